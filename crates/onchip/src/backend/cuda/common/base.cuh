// Numbers, threads and addresses. No toolkit header is included anywhere.
#pragma once
#include "generated.cuh"

#define INF __int_as_float(0x7f800000)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr float LOG2E = 1.4426950408889634f;
constexpr float LN2 = 0.6931471805599453f;
constexpr u32 ALL_LANES = 0xffffffffu;

// The one allocation that the planner has laid out.
extern __shared__ __align__(1024) char shared_memory[];

INLINE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

template <class T> INLINE T* shared_pointer(u32 offset) { return reinterpret_cast<T*>(shared_memory + offset); }

// Tells the compiler that all lanes agree, so that the value can live in a uniform register.
// All lanes must call it, and so `warp` too.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return uniform(threadIdx.x / 32); }
INLINE int divide_up(int count, int step) { return (count + step - 1) / step; }

// From sm_90 on, a kernel that is launched `starting_early` overlaps the one before it, and waits for that one
// only before it touches memory.
INLINE void let_next_kernel_start() {
    if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

INLINE void await_previous_kernel() {
    if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Two numbers rounded to a 16-bit type, the first in the low half.
INLINE u32 pack(float low, float high, int dtype) {
    u32 pair;
    if (dtype == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float widen(u16 bits, int dtype) {
    float value = __uint_as_float(u32(bits) << 16);
    if (dtype == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// The low or the high number of a pair.
INLINE float widen_half(u32 pair, bool high, int dtype) {
    return dtype == BF16 && high ? __uint_as_float(pair & 0xffff0000) : widen(pair >> 16 * high, dtype);
}

INLINE float load_float(const char* address, int dtype) {
    if (dtype == F32) return __ldg(reinterpret_cast<const float*>(address));
    return widen(__ldg(reinterpret_cast<const u16*>(address)), dtype);
}

INLINE void store_float(char* address, float value, int dtype) {
    if (dtype == F32) *reinterpret_cast<float*>(address) = value;
    else *reinterpret_cast<u16*>(address) = u16(pack(value, 0.f, dtype));
}

INLINE char* row_address(const Rows& rows, int batch, int token, int head) {
    return rows.first + batch * rows.batch_stride + token * rows.token_stride + head * rows.head_stride;
}

// Indices are clamped: that broadcasts an axis of size 1, and keeps the overhang of a tile in bounds.
INLINE i64 axis_offset(const Strided& tensor, int axis, int index) {
    return min(index, tensor.last[axis]) * tensor.strides[axis];
}

INLINE char* element_address(const Strided& tensor, int a, int b, int c, int d) {
    return tensor.first + axis_offset(tensor, 0, a) + axis_offset(tensor, 1, b) + axis_offset(tensor, 2, c) +
           axis_offset(tensor, 3, d);
}

INLINE float load_element(const Strided& tensor, int a, int b, int c, int d) {
    return load_float(element_address(tensor, a, b, c, d), tensor.dtype);
}

INLINE float load_factor(const Strided& factors, int sequence, int kv_head) {
    return factors.first ? load_float(element_address(factors, 0, 0, sequence, kv_head), F32) : 1.f;
}
