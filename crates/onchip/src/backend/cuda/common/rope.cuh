// The angles of rotary position embeddings.
#pragma once
#include "base.cuh"

struct Angle {
    float sine, cosine;

    // The product wraps away whole turns, so the angle is as exact at any position.
    INLINE Angle(const Rotation& rope, int pair, i64 position) {
        sincospif(float(int(rope.turns[pair] * u64(position) >> 32)) * 0x1p-31f, &sine, &cosine);
    }
};
