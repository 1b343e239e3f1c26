// Copies between any two layouts. Where the target's rows are longer than the source's, they end in zeros.
#include "base.cuh"

template <class Element> INLINE void copy(const Relayout& call) {
    const Strided &from = call.from, &to = call.to;
    for (u64 index = u64(blockIdx.x) * THREADS + threadIdx.x; index < call.count; index += u64(gridDim.x) * THREADS) {
        u64 rest = index;
        int at[4];
        UNROLL for (int axis = 3; axis >= 0; axis--) {
            const u32 size = to.last[axis] + 1;
            at[axis] = rest % size;
            rest /= size;
        }
        const Element value = *reinterpret_cast<const Element*>(element_address(from, at[0], at[1], at[2], at[3]));
        *reinterpret_cast<Element*>(element_address(to, at[0], at[1], at[2], at[3])) = at[3] <= from.last[3] ? value : 0;
    }
}

KERNEL(const __grid_constant__ Relayout call) {
    if (call.element_bytes == 1) copy<char>(call);
    else if (call.element_bytes == 2) copy<u16>(call);
    else copy<u32>(call);
}
