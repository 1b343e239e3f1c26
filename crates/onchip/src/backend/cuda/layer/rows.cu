// Norms and softmax. ROW_THREADS threads share a row and hold it in registers, so memory is read once.
// What a longer row has beyond that is read again in each sweep.
#include "chunks.cuh"

constexpr int STEP = ROW_THREADS * CHUNK;

struct Row {
    const Line<DTYPE> x, residual;
    const int first, columns;
    Chunk held[HELD];

    INLINE Row(const RowCall& call, const u64 (&at)[3], int columns)
        : x(call.x, at), residual(call.residual, at), first(threadIdx.x % ROW_THREADS * CHUNK), columns(columns) {
        // Every load goes out before any is used: past the end, the first chunk stands in.
        UNROLL for (int i = 0; i < HELD; i++) load(held[i], first + i * STEP < columns ? first + i * STEP : 0);
    }

    // Calls `visit(values, column)` on each of this thread's chunks.
    template <class Visit> INLINE void sweep(Visit visit) const {
        UNROLL for (int i = 0; i < HELD; i++) {
            if (first + i * STEP < columns) visit(held[i], first + i * STEP);
        }
        _Pragma("unroll 2") for (int column = first + HELD * STEP; MAY_BE_LONGER && column < columns; column += STEP) {
            Chunk values;
            load(values, column);
            visit(values, column);
        }
    }

    // Joins `term` of every element of the row. Each reduction of a kernel has a PLACE of its own.
    template <int PLACE, class Term, class Join> INLINE float reduce(float neutral, Term term, Join join) const {
        float total = neutral;
        sweep([&](const Chunk& values, int) {
            float part = term(values[0]);
            UNROLL for (int i = 1; i < CHUNK; i++) part = join(part, term(values[i]));
            total = join(total, part);
        });
        const auto among_lanes = [&](int lanes) {
            UNROLL for (int distance = 1; distance < lanes; distance *= 2) total = join(total, __shfl_xor_sync(ALL_LANES, total, distance));
        };
        among_lanes(ROW_THREADS < 32 ? ROW_THREADS : 32);
        if constexpr (ROW_THREADS > 32) {
            constexpr int WARPS = ROW_THREADS / 32;
            float* totals = shared_pointer<float>(TOTALS_OFFSET + PLACE * TOTALS_STAGE_STRIDE);
            if (lane() == 0) totals[threadIdx.x / 32] = total;
            __syncthreads();
            total = totals[threadIdx.x / ROW_THREADS * WARPS + lane() % WARPS];
            among_lanes(WARPS);
        }
        return total;
    }

    template <int PLACE, class Term> INLINE float sum(Term term) const {
        return reduce<PLACE>(0.f, term, [](float a, float b) { return a + b; });
    }

  private:
    INLINE void load(Chunk& values, int column) const {
        x.load(values, column);
        if constexpr (RESIDUAL) {
            Chunk other;
            residual.load(other, column);
            UNROLL for (int i = 0; i < CHUNK; i++) {
                values[i] += other[i];
                if (DTYPE != F32) values[i] = widen_half(pack(0.f, values[i], DTYPE), true, DTYPE);
            }
        }
    }
};

INLINE void normalize(const RowCall& call, const Row& row, const u64 (&at)[3]) {
    const float count = float(call.sizes[3]);
    const float mean = CENTRED ? row.sum<0>([](float x) { return x; }) / count : 0.f;
    const float squares = row.sum<1>([&](float x) { return (x - mean) * (x - mean); });
    const float factor = 1.f / sqrtf(squares / count + call.eps);
    const Line<DTYPE> out(call.out, at), sum(call.sum, at);
    const Line<WEIGHT_DTYPE> weight(call.weight, {});
    const Line<BIAS_DTYPE> bias(call.bias, {});
    row.sweep([&](const Chunk& values, int column) {
        Chunk results, biases;
        weight.load(results, column);
        if (BIAS) bias.load(biases, column);
        UNROLL for (int i = 0; i < CHUNK; i++) {
            const float normal = (values[i] - mean) * factor;
            results[i] = BIAS ? fmaf(normal, results[i], biases[i]) : normal * results[i];
        }
        out.store(results, column);
        if (RESIDUAL && call.sum.first) sum.store(values, column);
    });
}

INLINE void softmax(const RowCall& call, const Row& row, const u64 (&at)[3]) {
    const float peak = row.reduce<0>(-INF, [](float x) { return x; }, [](float a, float b) { return fmaxf(a, b); });
    const float base = peak == -INF ? 0.f : peak;
    const auto weight = [&](float x) { return DTYPE == F32 ? expf(x - base) : fast_exp2((x - base) * LOG2E); };
    const float total = row.sum<1>(weight), factor = total == 0.f ? 0.f : 1.f / total;
    const Line<DTYPE> out(call.out, at);
    row.sweep([&](const Chunk& values, int column) {
        Chunk results;
        UNROLL for (int i = 0; i < CHUNK; i++) results[i] = weight(values[i]) * factor;
        out.store(results, column);
    });
}

KERNEL(const __grid_constant__ RowCall call) {
    const u64 index = u64(blockIdx.x) * (THREADS / ROW_THREADS) + threadIdx.x / ROW_THREADS;
    // Threads past the last row still take part in the reductions.
    const bool present = index < call.rows;
    u64 at[3];
    locate(at, present ? index : call.rows - 1, call.sizes);
    await_previous_kernel();
    let_next_kernel_start();
    const Row row(call, at, present ? int(call.sizes[3]) : 0);
    if constexpr (SOFTMAX) softmax(call, row, at);
    else normalize(call, row, at);
}
