// Streams a split's keys and values through a circle of stages for each team. Teams take turns at COLUMNS keys each.
#pragma once
#include "assignment.cuh"
#include "stages.cuh"

constexpr int STAGES = K_STAGES / TEAMS;
// Refilling a stage as soon as it is read takes a barrier, which a lone warp gets for nothing.
constexpr bool REFILLS_AT_ONCE = STAGES == 1 || TEAM_THREADS == 32;
constexpr int IN_FLIGHT = REFILLS_AT_ONCE ? STAGES : STAGES - 1;
// racecheck sees hazards that are not there once a block's teams have passed unequal numbers of named barriers.
// So such teams take as many steps as the first, even if their last holds no key. They would only wait otherwise.
constexpr bool KEEPS_PACE = TEAMS > 1 && TEAM_THREADS > 32;

// A team's share of a split's keys, in steps up to `end`.
//
// Batch-invariant splits have fixed bounds. Others take turns, as many of them as the keys turn out to be worth.
// A split's first turn is IN_FLIGHT steps long, so that it knows all those pages before it knows the length.
struct Share {
    // Step `i` is at `start + i * STEP` in the first turn, and then at `later_start + i * stride`.
    int start, later_start, stride = STEP, end;
    // How far beyond `end` a step may start.
    int overrun;

    INLINE static int start_of(const CacheAttention& call, const Assignment& tile, int split, int team) {
        return (INVARIANT ? max(split << call.start.split_shift, tile.first(call)) : tile.first(call) + split * IN_FLIGHT * STEP) + team * COLUMNS;
    }

    INLINE Share(const CacheAttention& call, const Assignment& tile, int split, int team)
        : start(start_of(call, tile, split, team)), later_start(start), end(tile.end(call)), overrun(KEEPS_PACE ? team * COLUMNS : 0) {
        const int busy = min((end - tile.first(call) - 1 >> call.start.split_shift) + 1, count_splits(call));
        if (INVARIANT) end = min(end, split + 1 << call.start.split_shift);
        else end = split < busy ? end : 0, stride *= busy, later_start -= split * (IN_FLIGHT - 1) * STEP;
    }

    INLINE int column(int step) const { return step < IN_FLIGHT ? start + step * STEP : later_start + step * stride; }
    INLINE bool has(int step) const { return column(step) - overrun < end; }
};

// Page numbers are copied into shared memory too, each with the keys of IN_FLIGHT steps earlier. A load into
// registers would come back behind the keys that were asked for before it, and hold up the next.
struct PageNumbers {
    // Those of a thread's rows in one step.
    struct alignas(OWN_ROWS < 4 ? 4 * OWN_ROWS : 16) Own {
        u32 of_row[OWN_ROWS];
    };
    static_assert(DOWN * sizeof(Own) <= PAGE_NUMBERS_STAGE_STRIDE);

    const int team, page_shift, last_position;
    const int* table;

    // A sequence past the batch has no keys, and no row in the table.
    INLINE PageNumbers(const CacheStart& start, int sequence, int team)
        : team(team), page_shift(start.page_shift), last_position(sequence < start.batch ? max(start.keys - 1, 0) : 0),
          table(reinterpret_cast<const int*>(start.table + (sequence < start.batch ? sequence : 0) * start.table_stride)) {}

    // The threads that copy the same rows share this work. Even an empty table has a first entry to read.
    INLINE void start_copy(int column, int stage) const {
        UNROLL for (int start = 0; start < OWN_ROWS; start += ACROSS) {
            const int i = start + team_thread() % ACROSS;
            const int* entry = table + (min(u32(column + own_row(i)), u32(last_position)) >> page_shift);
            asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p cp.async.ca.shared.global [%0], [%1], 4; }"
                         ::"r"(shared_address(offset(stage) + 4 * i)), "l"(entry), "r"(i), "n"(OWN_ROWS) : "memory");
        }
    }

    INLINE void start_first_copies(int column) const {
        UNROLL for (int step = 0; step < IN_FLIGHT; step++) start_copy(column + step * STEP, step);
        commit_copies();
    }

    // Leaves the stage free for the next numbers.
    INLINE Own take(int stage) const {
        const Own own = *shared_pointer<Own>(offset(stage));
        __syncwarp();
        return own;
    }

  private:
    INLINE u32 offset(int stage) const {
        return PAGE_NUMBERS_OFFSET + (team * STAGES + stage) * PAGE_NUMBERS_STAGE_STRIDE + own_row(0) * u32(sizeof(Own));
    }
};

struct Stream {
    const CacheAttention& call;
    const PageNumbers& pages;
    const int team, first_key;
    const Source key_source, value_source;
    const Copier copier;
    // Last, since it waits for the length.
    const Share share;

    INLINE Stream(const CacheAttention& call, const Assignment& tile, int split, const PageNumbers& pages)
        : call(call), pages(pages), team(pages.team), first_key(tile.first_key),
          key_source(call.k, call.is_paged ? 0 : tile.sequence, tile.kv_head, 0, HEAD_SIZE),
          value_source(call.v, call.is_paged ? 0 : tile.sequence, tile.kv_head, tile.slice, VALUE_SIZE - tile.slice),
          copier(call.evicts_first), share(call, tile, split, team) {}

    // The first page numbers must be the last group of copies but one.
    INLINE void begin() const {
        await_groups_before<1>();
        __syncwarp();
        ROLLED for (int step = 0; step < IN_FLIGHT; step++) start_copies(step, step);
    }

    INLINE Stage<HEAD_WIDTH, K_STAGE_STRIDE> keys(int stage) const { return {K_OFFSET + (team * STAGES + stage) * K_STAGE_STRIDE}; }
    INLINE Stage<VALUE_WIDTH, V_STAGE_STRIDE> values(int stage) const { return {V_OFFSET + (team * STAGES + stage) * V_STAGE_STRIDE}; }

    INLINE void take(int step, int stage) const {
        await_groups_before<IN_FLIGHT - 1>();
        sync_team();
        if constexpr (!REFILLS_AT_ONCE) start_copies(step + IN_FLIGHT, refilled_after(stage));
    }

    INLINE void give_back(int step, int stage) const {
        if constexpr (REFILLS_AT_ONCE) sync_team(), start_copies(step + IN_FLIGHT, stage);
    }

  private:
    // The stage of the step that is IN_FLIGHT later.
    INLINE static int refilled_after(int stage) { return REFILLS_AT_ONCE ? stage : stage == 0 ? STAGES - 1 : stage - 1; }

    INLINE void start_copies(int step, int stage) const {
        const int first = share.column(step);
        if (share.has(step)) {
            const PageNumbers::Own own = pages.take(stage);
            pages.start_copy(share.column(step + IN_FLIGHT), refilled_after(stage));
            UNROLL for (int i = 0; i < OWN_ROWS; i++) {
                if (COLUMNS % DOWN != 0 && own_row(i) >= COLUMNS) break;
                const bool present = first + own_row(i) < share.end && own.of_row[i] < call.page_count;
                const u32 page = present ? own.of_row[i] : 0, slot = present ? slot_of(pages.page_shift, first_key + first + own_row(i)) : 0;
                keys(stage).start_copy(key_source, i, page, slot, present, copier);
                values(stage).start_copy(value_source, i, page, slot, present, copier);
            }
        }
        commit_copies();
    }
};
