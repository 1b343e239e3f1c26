// What the backward pass needs to know of each query: its log-sum-exp as a reference for weights, and
// delta = d_out . out - d_lse, which every weight's gradient is measured from. Eight lanes take a query.
#include "base.cuh"

INLINE float dot_of_words(u32 a, u32 b, int dtype) {
    if (dtype == F32) return __uint_as_float(a) * __uint_as_float(b);
    return fmaf(widen(a, dtype), widen(b, dtype), widen(a >> 16, dtype) * widen(b >> 16, dtype));
}

KERNEL(const __grid_constant__ RowStatistics call) {
    const u64 index = u64(blockIdx.x) * (THREADS / 8) + threadIdx.x / 8, row = min(index, call.rows - 1);
    const u64 token = row / u32(call.heads);
    const int head = row - token * call.heads, batch = token / u32(call.queries), query = token - u64(batch) * call.queries;
    const uint4* out = reinterpret_cast<const uint4*>(row_address(call.out, batch, query, head));
    const uint4* d_out = reinterpret_cast<const uint4*>(row_address(call.d_out, batch, query, head));
    const float lse = load_float(row_address(call.lse, batch, query, head), F32);

    float delta = 0.f;
    _Pragma("unroll 2") for (int chunk = lane() % 8; chunk < call.chunks; chunk += 8) {
        const uint4 a = __ldg(out + chunk), b = __ldg(d_out + chunk);
        delta += (dot_of_words(a.x, b.x, call.dtype) + dot_of_words(a.y, b.y, call.dtype)) +
                 (dot_of_words(a.z, b.z, call.dtype) + dot_of_words(a.w, b.w, call.dtype));
    }
    UNROLL for (int distance = 1; distance < 8; distance *= 2) delta += __shfl_xor_sync(ALL_LANES, delta, distance);
    if (lane() % 8 != 0 || index != row) return;
    if (call.d_lse.first) delta -= load_float(row_address(call.d_lse, batch, query, head), F32);
    // A query that saw nothing gets weights of 0, whatever gradients arrive for it.
    const float2 statistics = lse == -INF ? float2{INF, 0.f} : float2{lse * call.reference_per_nat, delta};
    *reinterpret_cast<float2*>(row_address(call.statistics, batch, query, head)) = statistics;
}
