// Hopper's barriers in shared memory, and the circles of buffers that they guard.
#pragma once
#include "base.cuh"

INLINE bool is_elected_lane() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

struct Barrier {
    u32 address;

    INLINE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Waits until the phase of this parity is over. The phase before the first counts as odd.
    INLINE void wait(u32 parity) const {
        asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                     "@!over bra again; }" ::"r"(address), "r"(parity) : "memory");
    }
};

// One thread's place in a circle of buffers, each with a barrier for "full" and one for "empty".
template <u32 OFFSET, u32 STRIDE, u32 STAGES, u32 BARRIERS> struct Ring {
    u32 stage = 0, parity = 0;

    INLINE static void init(u32 writers, u32 readers) {
        for (Ring ring; ring.parity == 0; ring.advance()) {
            ring.full().init(writers);
            ring.empty().init(readers);
        }
    }

    INLINE u32 offset() const { return OFFSET + stage * STRIDE; }
    INLINE u32 address() const { return shared_address(offset()); }
    INLINE Barrier full() const { return {shared_address(BARRIERS + 16 * stage)}; }
    INLINE Barrier empty() const { return {shared_address(BARRIERS + 16 * stage + 8)}; }
    INLINE void wait_full() const { full().wait(parity); }
    INLINE void wait_empty() const { empty().wait(parity ^ 1); }

    INLINE void advance(u32 steps = 1) {
        stage += steps;
        parity ^= stage >= STAGES;
        stage -= stage >= STAGES ? STAGES : 0;
    }

    // Gives back a stage that this thread has read itself, and moves on.
    INLINE void release_in_thread(u32 steps = 1) {
        empty().arrive();
        advance(steps);
    }

    // The same on behalf of the whole warp, for a stage that only its products have read.
    INLINE void release(u32 steps = 1) {
        if (is_elected_lane()) empty().arrive();
        advance(steps);
    }
};

#define RING(NAME) Ring<NAME##_OFFSET, NAME##_STAGE_STRIDE, NAME##_STAGES, NAME##_BARRIERS_OFFSET>
