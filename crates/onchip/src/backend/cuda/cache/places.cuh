// Where a token lies in a cache and how its position turns it. Nothing that a table or a length holds leads
// outside the cache.
#pragma once
#include "formats.cuh"
#include "rope.cuh"

INLINE int load_index(const Strided& tensor, int row, int column) {
    return __ldg(reinterpret_cast<const int*>(element_address(tensor, 0, 0, row, column)));
}

// The page of a position within the capacity, or -1. Without a table, each sequence is one long page.
INLINE int page_of(const Pages& pages, int sequence, int position) {
    if (!pages.table.first) return sequence;
    const int page = load_index(pages.table, sequence, position >> pages.shift);
    return u32(page) < u32(pages.count) ? page : -1;
}

INLINE int slot_of(int page_shift, int position) { return position & (1 << page_shift) - 1; }

// Element `column` of a head at `position`, turned if it is in one of the `pairs`; 0 past the head's end.
INLINE float load_turned(const Strided& tensor, int dtype, const char* head, int column, const Rotation& rope, int pairs, int position) {
    const auto element = [&](int index) { return load_number(head + index * tensor.strides[3], dtype); };
    const float own = column <= tensor.last[3] ? element(column) : 0.f;
    if (column >= 2 * pairs) return own;
    const bool second = rope.interleaved ? column % 2 : column >= pairs;
    const int pair = rope.interleaved ? column / 2 : column - second * pairs, distance = rope.interleaved ? 1 : pairs;
    const float other = second ? element(column - distance) : -element(column + distance);
    const Angle angle(rope, pair, position);
    return fmaf(own, angle.cosine, other * angle.sine) * rope.gain;
}
