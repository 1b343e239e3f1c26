// Copies the queries of a call over a cache end to end, each turned by its position if there is a RoPE.
// A block takes one head of one tile.
#include "places.cuh"

KERNEL(const __grid_constant__ TurnQueries call) {
    const Schedule& schedule = call.schedule;
    const u32 index = blockIdx.x / schedule.heads, head = blockIdx.x % schedule.heads;
    if (index >= *schedule.slot_count) return;
    const Slot slot = schedule.slots[index];
    const Sequence sequence = schedule.sequences[slot.sequence];
    const int first = (index - slot.first_of_sequence) * call.tile_rows, rows = min(sequence.queries - first, call.tile_rows);
    const int shift = call.bottom_right ? sequence.keys - sequence.queries : 0, width = call.turned.last[3] + 1;
    _Pragma("unroll 4") for (int item = threadIdx.x; item < rows * width; item += THREADS) {
        const int token = first + item / width, column = item % width;
        const char* source = element_address(call.q, slot.sequence, token + (call.ragged ? sequence.first_query : 0), head, 0);
        const float value = load_turned(call.q, call.q.dtype, source, column, call.rope, call.rope.pairs, token + shift);
        store_float(element_address(call.turned, 0, sequence.first_query + token, head, column), value, call.turned.dtype);
    }
}
