// Lays FP8 values out as the tensor cores need them: in chunks of 16 keys, each holding one row of 16 bytes
// for every column, with the keys in the order that a fragment's lanes hold their weights.
#include "value_blocks.cuh"

KERNEL(const __grid_constant__ TransposeValues call) {
    if (blockIdx.x >= count_tiles(call.schedule)) return;
    const Tile tile = find_tile(call.problem, call.schedule, blockIdx.x);
    char* target = value_block<ROWS>(call.blocks, tile.sequence, tile.head, tile.rows, tile.first_row / ROWS);
    for (int item = threadIdx.x; item < ROWS / 16 * VALUE_WIDTH / 4; item += THREADS) {
        const int chunk = item / (VALUE_WIDTH / 4), column = item % (VALUE_WIDTH / 4) * 4;
        u32 fours[16];
        UNROLL for (int place = 0; place < 16; place++) {
            const int key = tile.first_row + 16 * chunk + place / 4 * 2 + place % 2 + place / 2 % 2 * 8;
            fours[place] = key < tile.rows.count ? __ldg(reinterpret_cast<const u32*>(row_address(call.v, tile, key) + column)) : 0;
        }
        UNROLL for (int byte = 0; byte < 4; byte++) {
            const auto two = [&](int place) { return __byte_perm(fours[place], fours[place + 1], 0x40 + 0x11 * byte); };
            const auto four = [&](int place) { return __byte_perm(two(place), two(place + 2), 0x5410); };
            reinterpret_cast<uint4*>(target)[chunk * SUMMED_WIDTH + column + byte] = {four(0), four(4), four(8), four(12)};
        }
    }
    constexpr u32 ONES = 0x38383838;
    for (int item = threadIdx.x; item < ROWS / 16 * 8 && ROUNDED_SUMS; item += THREADS) {
        reinterpret_cast<uint4*>(target)[item / 8 * SUMMED_WIDTH + VALUE_WIDTH + item % 8] = {ONES, ONES, ONES, ONES};
    }
}
