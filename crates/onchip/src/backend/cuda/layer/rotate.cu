// RoPE on one or two tensors, in place or not. A warp takes HEADS heads of one token, which share its angles.
#include "chunks.cuh"
#include "rope.cuh"

KERNEL(const __grid_constant__ RotateCall call) {
    const Rotation& rope = call.rope;
    const int first_groups = divide_up(call.x[0].last[2] + 1, HEADS);
    const u64 item = u64(blockIdx.x) * (THREADS / 32) + warp(), row = item / call.groups, tokens = call.x[0].last[1] + 1;
    const int group = item % call.groups, which = group >= first_groups, first_head = (group - which * first_groups) * HEADS;
    const Strided &x = call.x[which], &out = call.out[which];
    await_previous_kernel();
    let_next_kernel_start();
    if (item >= call.items) return;

    const u64 batch = row / tokens, token = row % tokens;
    const char* place = element_address(call.positions, 0, 0, batch, token);
    const i64 position = call.wide_positions ? *reinterpret_cast<const i64*>(place) : *reinterpret_cast<const int*>(place);
    const int heads = min(x.last[2] + 1 - first_head, HEADS);
    const auto head = [&](const Strided& tensor, int i) { return Line<DTYPE>(tensor, {batch, token, u64(first_head + i)}); };
    for (int pair = lane(); pair < rope.pairs; pair += 32) {
        const int left = rope.interleaved ? 2 * pair : pair, right = left + (rope.interleaved ? 1 : rope.pairs);
        Chunk a[HEADS], b[HEADS];
        UNROLL for (int i = 0; i < HEADS; i++) {
            if (i < heads) head(x, i).load(a[i], left), head(x, i).load(b[i], right);
        }
        const Angle angle(rope, pair, position);
        UNROLL for (int i = 0; i < HEADS && i < heads; i++) {
            head(out, i).store({fmaf(a[i][0], angle.cosine, -b[i][0] * angle.sine) * rope.gain}, left);
            head(out, i).store({fmaf(b[i][0], angle.cosine, a[i][0] * angle.sine) * rope.gain}, right);
        }
    }
    if (x.first == out.first) return;
    for (int column = 2 * rope.pairs + lane(); column <= x.last[3]; column += 32) {
        ROLLED for (int i = 0; i < heads; i++) {
            Chunk kept;
            head(x, i).load(kept, column);
            head(out, i).store(kept, column);
        }
    }
}
