// Turns, quantises and stores new tokens. A warp takes one block of one head; `blockIdx.y` is 0 for keys.
#include "places.cuh"

// The bf16 at or next above a number, and at or next below it.
INLINE float bf16_above(float x) { return __uint_as_float(__float_as_uint(x) + (x > 0.f ? 0xffff : 0) & 0xffff0000); }
INLINE float bf16_below(float x) { return -bf16_above(-x); }

INLINE float warp_max(float value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

struct Place {
    int sequence, position;  // the position is negative where the token has none
};

INLINE Place place_of(const Append& call, int batch, int token) {
    int first = 0, end = call.tokens;
    if (call.token_offsets.first) {
        for (int above = call.batch; above - batch > 1;) {
            const int middle = (batch + above) / 2;
            (load_index(call.token_offsets, 0, middle) <= token ? batch : above) = middle;
        }
        first = load_index(call.token_offsets, 0, batch), end = load_index(call.token_offsets, 0, batch + 1);
    }
    const i64 position = call.pages.lengths.first ? i64(load_index(call.pages.lengths, 0, batch)) - end + token : i64(token) - first;
    return {batch, first <= token && token < end && position < call.pages.capacity ? int(max(position, -1ll)) : -1};
}

// Stores the block's scale, and gives the lane's element in units of it.
INLINE float store_scale(float value, int code, const Strided& scales, int page, int slot, int head, int block) {
    const float largest_code = code == I8 ? 127.f : code == I16 ? 32767.f : code == U8 ? 15.f : code == E4M3 ? 448.f : 57344.f;
    const bool finite = __all_sync(ALL_LANES, fabsf(value) < INF);
    const float offset = code == U8 && finite ? bf16_below(-warp_max(-value)) : 0.f;
    const float scale = finite ? bf16_above(warp_max(fabsf(value - offset)) / largest_code) : INF - INF;
    if (lane() < scales_per_block(code)) {
        store_float(element_address(scales, page, slot, head, block * scales_per_block(code) + lane()), lane() ? offset : scale, BF16);
    }
    return scale > 0.f ? fminf(fmaxf((value - offset) / scale, -largest_code), largest_code) : 0.f;
}

KERNEL(const __grid_constant__ Append call) {
    const int side = blockIdx.y;
    const Strided &source = call.sources[side], &codes = call.codes[side], &scales = call.scales[side];
    const u64 item = u64(blockIdx.x) * (THREADS / 32) + warp(), row = item / u32(call.blocks), entry = row / u32(call.heads);
    const int block = item - row * call.blocks, head = row - entry * call.heads, column = block * BLOCK + lane();
    const int batch = entry / u32(call.tokens), token = entry - u64(batch) * call.tokens, code = codes.dtype;
    if (batch > source.last[0] || block * BLOCK > source.last[3]) return;
    const Place place = place_of(call, batch, token);
    const int page = place.position < 0 ? -1 : page_of(call.pages, place.sequence, place.position);
    if (page < 0) return;
    const int slot = slot_of(call.pages.shift, place.position);

    const char* first = element_address(source, batch, token, head, 0);
    float value = load_turned(source, source.dtype, first, column, call.rope, side == 0 ? call.rope.pairs : 0, place.position);
    if (column <= source.last[3]) value /= load_factor(call.factors[side], place.sequence, head);
    if (call.rotated) value = rotate_block(value);
    if (scales.first) value = store_scale(value, code, scales, page, slot, head, block);

    const int whole = __float2int_rn(value), neighbour = __shfl_down_sync(ALL_LANES, whole, 1);
    const int index = code == U8 ? column / 2 : column;
    if (index > codes.last[3] || (code == U8 && column % 2)) return;
    char* target = element_address(codes, page, slot, head, index);
    if (code == U8) *target = whole | neighbour << 4;
    else if (code == I8) *target = whole;
    else if (code == I16) *reinterpret_cast<short*>(target) = whole;
    else if (code == E4M3 || code == E5M2) *target = round_to_fp8(value, code);
    else store_float(target, value, code);
}
