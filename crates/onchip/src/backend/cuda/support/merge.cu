// Joins partial results; a warp takes one query of one head.
#include "base.cuh"

KERNEL(const __grid_constant__ Merge call) {
    const Strided& out = call.merged.out;
    const u64 row = u64(blockIdx.x) * (THREADS / 32) + warp();
    if (row >= call.rows) return;
    const u32 heads = out.last[2] + 1, queries = out.last[1] + 1;
    const int head = row % heads, query = row / heads % queries, batch = row / heads / queries;
    const Partial* parts = call.many_parts ? call.many_parts : call.few_parts;
    const auto lse_of = [&](int part) { return load_element(parts[part].lse, 0, batch, head, query); };

    float peak = -INF, total = 0.f;
    for (int part = 0; part < call.part_count; part++) peak = fmaxf(peak, lse_of(part));
    const float base = peak == -INF ? 0.f : peak;
    for (int part = 0; part < call.part_count; part++) total += expf(lse_of(part) - base);
    if (lane() == 0) store_float(element_address(call.merged.lse, 0, batch, head, query), base + logf(total), F32);

    constexpr int PER_LANE = 4;
    for (int first = lane(); first <= out.last[3]; first += 32 * PER_LANE) {
        float sums[PER_LANE] = {};
        for (int part = 0; part < call.part_count; part++) {
            const float lse = lse_of(part), weight = expf(lse - base) / total;
            if (lse == -INF) continue;
            UNROLL for (int i = 0; i < PER_LANE; i++) {
                sums[i] = fmaf(weight, load_element(parts[part].out, batch, query, head, first + 32 * i), sums[i]);
            }
        }
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            const int column = first + 32 * i;
            if (column <= out.last[3]) store_float(element_address(out, batch, query, head, column), sums[i], out.dtype);
        }
    }
}
