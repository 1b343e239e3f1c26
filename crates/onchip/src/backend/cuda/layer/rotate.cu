// RoPE on one or two tensors, in place or not. A thread turns CHUNK pairs in each of HEADS heads of one token,
// which share their angles.
#include "chunks.cuh"
#include "rope.cuh"

KERNEL(const __grid_constant__ RotateCall call) {
    const Rotation& rope = call.rope;
    const u64 item = u64(blockIdx.x) * THREADS + threadIdx.x;
    u64 at[3];
    locate(at, item / call.sizes[3], call.sizes);
    const int first_groups = divide_up(call.x[0].last[2] + 1, HEADS), pair = item % call.sizes[3] * CHUNK;
    const int which = at[2] >= first_groups, first_head = (int(at[2]) - which * first_groups) * HEADS;
    const Strided &x = call.x[which], &out = call.out[which];
    await_previous_kernel();
    let_next_kernel_start();
    if (item >= call.items) return;

    const char* place = element_address(call.positions, 0, 0, at[0], at[1]);
    const i64 position = call.wide_positions ? *reinterpret_cast<const i64*>(place) : *reinterpret_cast<const int*>(place);
    const int heads = min(x.last[2] + 1 - first_head, HEADS);
    const auto head = [&](const Strided& tensor, int i) { return Line<DTYPE>(tensor, {at[0], at[1], u64(first_head + i)}); };
    const int columns[2] = {INTERLEAVED ? 2 * pair : pair, INTERLEAVED ? 2 * pair + CHUNK : rope.pairs + pair};
    Chunk held[HEADS][2];
    UNROLL for (int i = 0; i < 2 * HEADS; i++) head(x, min(i / 2, heads - 1)).load(held[i / 2][i % 2], columns[i % 2]);
    UNROLL for (int j = 0; j < CHUNK; j++) {
        const Angle angle(rope, pair + j, position);
        const int left = INTERLEAVED ? 2 * j : j, right = left + (INTERLEAVED ? 1 : CHUNK);
        UNROLL for (int i = 0; i < HEADS; i++) {
            float &a = held[i][left / CHUNK][left % CHUNK], &b = held[i][right / CHUNK][right % CHUNK];
            const float turned = fmaf(a, angle.cosine, -b * angle.sine) * rope.gain;
            b = fmaf(b, angle.cosine, a * angle.sine) * rope.gain, a = turned;
        }
    }
    UNROLL for (int i = 0; i < 2 * HEADS; i++) {
        if (i / 2 < heads) head(out, i / 2).store(held[i / 2][i % 2], columns[i % 2]);
    }
    if (x.first == out.first) return;
    for (int column = 2 * rope.pairs + pair; column <= x.last[3]; column += rope.pairs) {
        ROLLED for (int i = 0; i < heads; i++) {
            Chunk kept;
            head(x, i).load(kept, column);
            head(out, i).store(kept, column);
        }
    }
}
