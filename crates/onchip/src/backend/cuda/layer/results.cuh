// Which tile of a matrix product a block computes, and where it goes.
#pragma once
#include "base.cuh"

struct Place {
    int outer, inner, row, column;

    // Tiles are numbered down a band of rows and then across, so that those that run at once share their
    // operands in L2.
    INLINE Place(const ProductResults& results, u32 index, int tile_rows) {
        constexpr u32 BAND = 8;
        const u32 down = divide_up(results.rows, tile_rows), across = divide_up(results.columns, COLUMNS);
        outer = inner = row = 0, column = index * COLUMNS;
        // Few rows make a short call, in which the divisions would show.
        if (down == 1 && index < across) return;
        const u32 batch = index / (down * across), own = index % (down * across);
        const u32 first = own / (BAND * across) * BAND, height = min(BAND, down - first), rest = own % (BAND * across);
        outer = batch / (results.out.last[1] + 1), inner = batch % (results.out.last[1] + 1);
        row = (first + rest % height) * tile_rows, column = rest / height * COLUMNS;
    }
};

INLINE float load_bias(const ProductResults& results, int column) {
    return results.bias.first ? load_element(results.bias, 0, 0, 0, column) : 0.f;
}
