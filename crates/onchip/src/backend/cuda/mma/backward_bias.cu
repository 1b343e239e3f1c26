// The gradient of one tile of the bias. The block visits every tile of scores that the bias is broadcast
// to, so it needs no f32 copy of the bias and its sums have a fixed order.
#include "backward.cuh"

// What an index of the bias stands for: itself or, on an axis of size 1, everything below `all`.
struct Broadcast {
    int first, end;

    INLINE Broadcast(int axis_last, int index, int step, int all)
        : first(index), end(axis_last == 0 ? all : min(index + step, all)) {}
};

KERNEL(const __grid_constant__ MmaBackward call) {
    const Problem& problem = call.problem;
    const Strided& d_bias = call.tensors.d_bias;
    const int* last = d_bias.last;
    u32 rest = blockIdx.x;
    const auto digit = [&](u32 base) {
        const int value = rest % base;
        rest /= base;
        return value;
    };
    const int key = digit(last[3] / KEYS + 1) * KEYS, query = digit(last[2] / QUERIES + 1) * QUERIES;
    const int head = digit(last[1] + 1), batch = rest;

    ScoreShare total;
    const Broadcast sequences(last[0], batch, 1, problem.batch), heads(last[1], head, 1, problem.heads);
    ROLLED for (int b = sequences.first; b < sequences.end; b++) {
        const Sequence sequence = find_sequence(problem, call.schedule, b);
        const Broadcast rows(last[2], query, QUERIES, sequence.queries), columns(last[3], key, KEYS, sequence.keys);
        const Band<false> band(problem, sequence.queries, sequence.keys);
        ROLLED for (int h = heads.first; h < heads.end; h++) {
            ROLLED for (int row = rows.first; row < rows.end; row += QUERIES) {
                ROLLED for (int column = columns.first; column < columns.end; column += KEYS) {
                    if (!band.touches(row, QUERIES, column, KEYS)) continue;
                    const Tokens queries{b, h, {sequence.first_query, sequence.queries}, row};
                    const Tokens keys{b, h / problem.group, {sequence.first_key, sequence.keys}, column};
                    query_side(0).start_copy(call.q, call.d_out, queries);
                    key_side(0).start_copy(call.k, call.v, keys);
                    await_copies();
                    differentiate_scores<false>(call, query_side(0), queries, key_side(0), keys, [&](int m, int, int, auto&, auto& d) {
                        UNROLL for (int i = 0; i < total.N; i++) total.sums[m][i] += d[i];
                    });
                    __syncthreads();
                }
            }
        }
    }

    float (*sums)[KEYS + 1] = shared_pointer<float[KEYS + 1]>(SUMS_OFFSET);
    UNROLL for (int m = 0; m < total.FRAGMENTS && total.works(); m++) {
        UNROLL for (int i = 0; i < total.N; i++) {
            sums[total.row + 16 * m + lane_row() + 8 * half_of(i)][total.column + lane_column() + column_of(i)] = total.sums[m][i];
        }
    }
    __syncthreads();
    for (int index = threadIdx.x; index < QUERIES * KEYS; index += THREADS) {
        const int row = index / KEYS, column = index % KEYS;
        if (query + row > last[2] || key + column > last[3]) continue;
        const Broadcast rows(last[2], row, 1, QUERIES), columns(last[3], column, 1, KEYS);
        float sum = 0.f;
        ROLLED for (int r = rows.first; r < rows.end; r++) {
            float part = 0.f;
            ROLLED for (int c = columns.first; c < columns.end; c++) part += sums[r][c];
            sum += part;
        }
        store_float(element_address(d_bias, batch, head, query + row, key + column), sum, BIAS_DTYPE);
    }
}
