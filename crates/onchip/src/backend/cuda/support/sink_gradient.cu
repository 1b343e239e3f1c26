// The gradient of one head's sink: its weight times -delta, summed over all queries in a fixed order.
#include "base.cuh"

KERNEL(const __grid_constant__ SinkGradient call) {
    const int head = blockIdx.x;
    const float sink = load_element(call.sinks, 0, 0, 0, head);
    double sum = 0.;
    for (u64 token = threadIdx.x; token < u64(call.batch) * call.queries; token += THREADS) {
        const int batch = token / call.queries, query = token % call.queries;
        const float lse = load_float(row_address(call.lse, batch, query, head), F32);
        const float delta = reinterpret_cast<const Statistics*>(row_address(call.statistics, batch, query, head))->delta;
        if (lse != -INF) sum -= expf(sink - lse) * delta;
    }
    double* sums = shared_pointer<double>(SUMS_OFFSET);
    sums[threadIdx.x] = sum;
    for (int width = THREADS / 2; width > 0; width /= 2) {
        __syncthreads();
        if (threadIdx.x < width) sums[threadIdx.x] += sums[threadIdx.x + width];
    }
    if (threadIdx.x == 0) store_float(element_address(call.d_sinks, 0, 0, 0, head), float(sums[0]), call.d_sinks.dtype);
}
