// Turns a packed batch's offsets into a list of sequences and a list of tiles, long sequences first.
//
// Offsets are clamped to rise within the tensors, so whatever they hold no later kernel leaves its
// memory. Tokens before the first offset and after the last become four more sequences, each with only
// queries or only keys, so that every output is written.
#include "base.cuh"

constexpr int LENGTH_CLASSES = 33;

INLINE int2 higher(int2 a, int2 b) { return {max(a.x, b.x), max(a.y, b.y)}; }

INLINE int read_clamped(const Strided& numbers, int index, int most) {
    return min(max(*reinterpret_cast<const int*>(element_address(numbers, 0, 0, 0, index)), 0), most);
}

INLINE int2 offsets_at(const ListTiles& call, int index) {
    return {call.query_offsets.first ? read_clamped(call.query_offsets, index, call.queries) : call.queries / max(call.batch, 1) * index,
            call.are_lengths ? 0 : read_clamped(call.key_offsets, index, call.keys)};
}

// Each thread takes a run of sequences, and starts from the highest offsets before it.
INLINE void list_sequences(const ListTiles& call) {
    const int run = divide_up(call.batch, THREADS);
    const int first = min(int(threadIdx.x) * run, call.batch), end = min(first + run, call.batch);
    int2 highest = offsets_at(call, 0);
    const int2 start = highest;
    for (int index = first; index < end; index++) highest = higher(highest, offsets_at(call, index + 1));
    int2* peaks = shared_pointer<int2>(PEAKS_OFFSET);
    peaks[threadIdx.x] = highest;
    __syncthreads();

    highest = start;
    for (int thread = 0; thread < threadIdx.x && thread * run < call.batch; thread++) highest = higher(highest, peaks[thread]);
    for (int index = first; index < end; index++) {
        const int2 next = higher(highest, offsets_at(call, index + 1));
        const int keys = !call.are_lengths ? next.y - highest.y : call.key_offsets.first ? read_clamped(call.key_offsets, index, call.keys) : call.keys;
        call.sequences[index] = {highest.x, next.x - highest.x, highest.y, keys};
        highest = next;
    }
    if (threadIdx.x == THREADS - 1) {
        Sequence* strays = call.sequences + call.batch;
        strays[0] = {0, start.x, 0, 0};
        strays[1] = {highest.x, call.queries - highest.x, 0, 0};
        strays[2] = {0, 0, 0, start.y};
        strays[3] = {0, 0, highest.y, call.keys - highest.y};
    }
}

// Calls `use(index, tiles, length class)` for each sequence; the longest have the lowest class.
template <class Use> INLINE void for_each_sequence(const ListTiles& call, Use use) {
    for (int index = threadIdx.x; index < call.batch + STRAY_SEQUENCES; index += THREADS) {
        const Sequence sequence = call.sequences[index];
        const int rows = call.key_major ? sequence.keys : sequence.queries;
        use(index, divide_up(rows, call.tile_rows), __clz(call.key_major ? sequence.queries : sequence.keys));
    }
}

KERNEL(const __grid_constant__ ListTiles call) {
    u32* cursors = shared_pointer<u32>(CURSORS_OFFSET);
    list_sequences(call);
    __syncthreads();
    if (threadIdx.x < LENGTH_CLASSES) cursors[threadIdx.x] = 0;
    __syncthreads();
    for_each_sequence(call, [&](int, int tiles, int length_class) { atomicAdd(cursors + length_class, tiles); });
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 total = 0;
        for (int length_class = 0; length_class < LENGTH_CLASSES; length_class++) {
            const u32 tiles = cursors[length_class];
            cursors[length_class] = total;
            total += tiles;
        }
        *call.slot_count = total;
    }
    __syncthreads();
    for_each_sequence(call, [&](int index, int tiles, int length_class) {
        const u32 first = atomicAdd(cursors + length_class, tiles);
        for (int tile = 0; tile < tiles; tile++) call.slots[first + tile] = {u32(index), first};
    });
}
