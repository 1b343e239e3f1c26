// Attention's two products, as a warpgroup does them.
#pragma once
#include "boxes.cuh"
#include "fragment.cuh"

// Keeps the arithmetic behind `never_negative` ahead of the next wait, so that it runs under the product
// awaited. The assembler lifts a wait above all that it may; asking again after a stage that is `full`, in a
// way that seems to depend on the result, stops that.
template <class Stages> INLINE void finish_before_waiting(float never_negative, const Stages& full) {
    full.full().wait(full.parity ^ (never_negative < 0.f));
}

// A warpgroup's rows of a tile as a left operand: read in place, or copied once to registers, which frees
// the buffer and spares shared memory a third of its traffic.
template <int WIDTH, bool IN_REGISTERS> struct Resident {
    // The elements that one instruction takes, in four registers.
    static constexpr int DEPTH = 32 / INPUT_BYTES, WORDS = WIDTH / DEPTH * 4;
    u32 address;
    u32 operand[IN_REGISTERS ? WORDS : 1];

    template <class Stages> INLINE void take(Stages& ring) {
        ring.wait_full();
        address = ring.address();
        if constexpr (IN_REGISTERS) {
            const int row = threadIdx.x / 32 % 4 * 16 + lane() % 16;
            const u32 own = row * PANEL_ROW_BYTES + (lane() / 16 ^ row % 8) * 16;
            UNROLL for (int k = 0; k < WIDTH; k += DEPTH) {
                load_blocks<false>(operand + k / DEPTH * 4, address + (own ^ column_offset<GROUP_ROWS>(k)));
            }
            // The reads must be over before TMA may write here again.
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            ring.release_in_thread(GROUPS);
        }
    }

    // To be called once the last product that reads the rows is over.
    template <class Stages> INLINE void give_back(Stages& ring) const {
        if constexpr (!IN_REGISTERS) ring.release(GROUPS);
    }

    // NVRTC 13.0's assembler can give the operand's registers to the weights of a loop's last product, although the
    // next turn needs them. A store after that product, which it cannot tell is `never` made, keeps them.
    INLINE void keep(bool never) const {
        UNROLL for (int i = 0; i < WORDS && IN_REGISTERS; i += 4) {
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }"
                         ::"r"(int(never)), "r"(shared_address(0)), "r"(operand[i]), "r"(operand[i + 1]), "r"(operand[i + 2]), "r"(operand[i + 3]) : "memory");
        }
    }

    // Starts `dots = rows . columns`, each row with each row of the tile at `columns`.
    template <int N> INLINE void start_dots(float (&dots)[N], u32 columns) const {
        const Descriptor left(address, 16), right(columns, 16);
        begin_product();
        UNROLL for (int k = 0; k < WIDTH; k += DEPTH) {
            const u64 b = right.at(column_offset<2 * N>(k));
            if constexpr (IN_REGISTERS) wgmma<false>(dots, operand + k / DEPTH * 4, b, k > 0);
            else wgmma<false>(dots, left.at(column_offset<GROUP_ROWS>(k)), b, k > 0);
        }
        commit_product();
    }
};

// Starts `sums += weights x tile`: a weighted sum of the rows of the tile at `address`.
template <int N, int K> INLINE void start_weighted_sum(float (&sums)[N], u32 (&weights)[K], u32 address) {
    constexpr int HEIGHT = 4 * K;
    const Descriptor tile(address, HEIGHT * PANEL_ROW_BYTES);
    pin(sums);
    pin(weights);
    begin_product();
    UNROLL for (int k = 0; k < HEIGHT; k += 16) wgmma<true>(sums, weights + k / 4, tile.at(k * PANEL_ROW_BYTES), true);
    commit_product();
}
