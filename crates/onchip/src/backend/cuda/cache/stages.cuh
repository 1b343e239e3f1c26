// One step's keys or values in shared memory: how a team of warps copies them there, and dequantises them.
#pragma once
#include "matrices.cuh"
#include "places.cuh"
#include "swizzled.cuh"

constexpr int TEAM_THREADS = THREADS / TEAMS;
// Codes of the kernel's own type are multiplied where they land.
constexpr bool NATIVE = CODE == DTYPE;
// A rotation can raise an element by sqrt(32), which f16 must have room for.
constexpr float HEADROOM = DTYPE == F16 && ROTATED ? 8.f : 1.f;

// INT4 becomes bf16 two elements at a time, four apart in their word. Rows keep that order in shared memory.
constexpr bool PAIRED = CODE == U8 && DTYPE == BF16;

INLINE int place_of_column(int column) { return PAIRED ? column / 8 * 8 + column % 4 * 2 + column / 4 % 2 : column; }

// Elements `i` and `i + 4` of a word. A code in the fraction of 128 is exact, and so is taking 128 away.
INLINE u32 dequantize_pair(u32 word, int i, u32 scales, u32 offsets) {
    u32 pair;
    asm("lop3.b32 %0, %1, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 %0, %0, %2, %3; fma.rn.bf16x2 %0, %0, %4, %5;"
        : "=&r"(pair) : "r"(word >> 4 * i), "r"(0x3f803f80), "r"(0xc300c300), "r"(scales), "r"(offsets));
    return pair;
}

INLINE int team_thread() { return threadIdx.x % TEAM_THREADS; }

INLINE void sync_team() {
    static_assert(TEAMS == 1 || TEAM_THREADS == 32 || TEAMS == 2);
    if constexpr (TEAM_THREADS == 32) __syncwarp();
    else if (TEAMS == 1 || threadIdx.x < TEAM_THREADS) asm volatile("bar.sync 1, %0;" ::"n"(TEAM_THREADS) : "memory");
    else asm volatile("bar.sync 2, %0;" ::"n"(TEAM_THREADS) : "memory");
}

// Threads that copy one row together, and the rows that each has a hand in.
constexpr int HEAD_CHUNKS = HEAD_WIDTH * code_bits(CODE) / 8 / CHUNK_BYTES;
constexpr int ACROSS = HEAD_CHUNKS >= 16 ? 8 : HEAD_CHUNKS >= 4 ? 4 : 2, DOWN = TEAM_THREADS / ACROSS;
constexpr int OWN_ROWS = (COLUMNS + DOWN - 1) / DOWN;

// The row that is a thread's `i`th.
INLINE int own_row(int i) { return team_thread() / ACROSS + i * DOWN; }

// The compiler would multiply in 64 bits.
INLINE const char* advanced(const char* address, u32 count, u32 stride) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
    return address;
}

// A thread's first piece of one head's rows. The host sees to it that both strides fit 32 bits.
struct RowSource {
    const Rows& rows;
    const char* own;

    INLINE RowSource(const Rows& rows, int sequence, int head, int skipped, int piece)
        : rows(rows), own(row_address(rows, sequence, 0, head) + skipped + team_thread() % ACROSS * piece) {
        // Or else the compiler works it out again at every step.
        asm volatile("" : "+l"(own));
    }

    INLINE const char* at(u32 page, u32 slot) const { return advanced(advanced(own, page, rows.batch_stride), slot, rows.token_stride); }
};

// One head's elements from `first` on, `size` in all.
struct Source {
    static constexpr int BLOCK_SCALE_BYTES = SCALED ? 2 * scales_per_block(CODE) : 0;
    RowSource codes, scales;
    int code_bytes, scale_bytes;

    INLINE Source(const CacheTensor& tensor, int sequence, int head, int first, int size)
        : codes(tensor.codes, sequence, head, first * code_bits(CODE) / 8, CHUNK_BYTES),
          scales(tensor.scales, sequence, head, first / BLOCK * BLOCK_SCALE_BYTES, 4),
          code_bytes((SCALED ? divide_up(size, BLOCK) * BLOCK : size) * code_bits(CODE) / 8),
          scale_bytes(divide_up(size, BLOCK) * BLOCK_SCALE_BYTES) {}
};

// COLUMNS swizzled rows of WIDTH codes, and then the rows of their scales.
template <int WIDTH, u32 BYTES> struct Stage {
    static constexpr int CODE_BYTES = WIDTH * code_bits(CODE) / 8;
    static constexpr int BLOCK_SCALE_BYTES = Source::BLOCK_SCALE_BYTES, SCALE_BYTES = (WIDTH / BLOCK * BLOCK_SCALE_BYTES + 3) / 4 * 4;
    static_assert(BYTES >= COLUMNS * (CODE_BYTES + SCALE_BYTES));
    u32 offset;

    INLINE u32 code_at(int row, int byte) const { return offset + swizzle<CODE_BYTES>(row, byte); }
    INLINE u32 scale_at(int row, int byte) const { return offset + COLUMNS * CODE_BYTES + row * SCALE_BYTES + byte; }

    // Starts copying the thread's `i`th row, with zeros after its end or if it is not `present`.
    INLINE void start_copy(const Source& source, int i, u32 page, u32 slot, bool present, const Copier& copier) const {
        copy<CHUNK_BYTES, CODE_BYTES>(i, source.codes.at(page, slot), source.code_bytes, present, copier);
        copy<4, SCALE_BYTES>(i, source.scales.at(page, slot), source.scale_bytes, present, copier);
    }

    // The rows in the kernel's type, at `spare` if they must be converted.
    INLINE auto dequantized(u32 spare) const {
        if constexpr (NATIVE) return Swizzled<WIDTH>{offset};
        else return converted(spare);
    }

  private:
    // A thread takes a block at a time.
    INLINE Matrix<WIDTH> converted(u32 spare) const {
        constexpr int ITEMS = COLUMNS * WIDTH / BLOCK, WORDS = code_bits(CODE);
        const Matrix<WIDTH> result{spare};
        _Pragma("unroll 2") for (int start = 0; start < ITEMS; start += TEAM_THREADS) {
            const u32 item = start + team_thread(), row = item % COLUMNS, block = item / COLUMNS;
            if (ITEMS % TEAM_THREADS != 0 && item >= ITEMS) break;
            alignas(16) u32 words[WORDS];
            UNROLL for (int i = 0; i < WORDS; i += 4) {
                *reinterpret_cast<uint4*>(words + i) = *shared_pointer<uint4>(code_at(row, 4 * (block * WORDS + i)));
            }
            const u16* scales = shared_pointer<u16>(scale_at(row, block * BLOCK_SCALE_BYTES));
            const float scale = SCALED ? widen(scales[0], BF16) / HEADROOM : 1.f, zero = CODE == U8 ? widen(scales[1], BF16) / HEADROOM : 0.f;
            const auto value = [&](int i) { return dequantize<CODE, DTYPE == F32>(words, i, scale, zero); };
            const u32 both = PAIRED ? *reinterpret_cast<const u32*>(scales) : 0;
            const auto word = [&](int i) {
                if (PAIRED) return dequantize_pair(words[i / 4 % WORDS], i % 4, __byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232));
                return DTYPE == F32 ? __float_as_uint(value(i)) : pack(value(2 * i), value(2 * i + 1), DTYPE);
            };
            UNROLL for (int i = 0; i < BLOCK * ELEMENT_BYTES / 4; i += 4) {
                *shared_pointer<uint4>(result.from(row, block * BLOCK).offset + 4 * i) = {word(i), word(i + 1), word(i + 2), word(i + 3)};
            }
        }
        return result;
    }

    template <int PIECE, int ROOM> INLINE void copy(int i, const char* source, int bytes, bool present, const Copier& copier) const {
        // The swizzle repeats every 8 rows and 128 bytes, so most copies differ from another only by a constant.
        const int own = team_thread() % ACROSS * PIECE, row = own_row(0) + i * DOWN % 8, rows_beyond = i * DOWN / 8 * 8;
        UNROLL for (int start = 0; start < ROOM; start += ACROSS * PIECE) {
            if (start + ACROSS * PIECE > ROOM && start + own >= ROOM) break;
            const int count = !present ? 0 : start + ACROSS * PIECE <= bytes ? PIECE : min(max(bytes - start - own, 0), PIECE);
            const u32 near = PIECE == CHUNK_BYTES ? code_at(row, own + start % 128) : scale_at(row, own + start % 128);
            copier.start<PIECE>(near, source + start, count, true, rows_beyond * ROOM + start / 128 * 128);
        }
    }
};
