// One function of one or two tensors, element by element.
#include "chunks.cuh"

INLINE float silu(float x) {
    return DTYPE == F32 ? x / (1.f + expf(-x)) : __fdividef(x, 1.f + fast_exp2(-x * LOG2E));
}

INLINE float apply(float a, float b) {
    return FUNCTION == SILU ? silu(a) : FUNCTION == SWIGLU ? silu(a) * b : FUNCTION == ADD ? a + b : a * b;
}

KERNEL(const __grid_constant__ ElementwiseCall call) {
    const u64 row_chunks = call.sizes[3] / CHUNK, first = u64(blockIdx.x) * (HELD * THREADS) + threadIdx.x;
    u64 at[HELD][3], columns[HELD];
    UNROLL for (int i = 0; i < HELD; i++) {
        const u64 chunk = min(first + i * THREADS, call.chunks - 1), row = chunk < row_chunks ? 0 : chunk / row_chunks;
        locate(at[i], row, call.sizes);
        columns[i] = (chunk - row * row_chunks) * CHUNK;
    }
    await_previous_kernel();
    let_next_kernel_start();
    Chunk a[HELD], b[HELD] = {};
    UNROLL for (int i = 0; i < HELD; i++) {
        Line<DTYPE>(call.a, at[i]).load(a[i], columns[i]);
        if (FUNCTION != SILU) Line<DTYPE>(call.b, at[i]).load(b[i], columns[i]);
    }
    UNROLL for (int i = 0; i < HELD; i++) {
        UNROLL for (int j = 0; j < CHUNK; j++) a[i][j] = apply(a[i][j], b[i][j]);
        if (first + i * THREADS < call.chunks) Line<DTYPE>(call.out, at[i]).store(a[i], columns[i]);
    }
}
