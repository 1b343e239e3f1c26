// d = a b^T for bf16 a and b of 128 x 64, in one block of 128 threads with SHARED_BYTES of dynamic shared memory.
// It compiles for sm_100a. It has not been run.
//
// Every offset and size comes from the plan, whose constants go before this file:
//
//     onchip plan tcgen05-product.toml -o plan.cuh
//     nvcc -arch=sm_100a -cubin -include plan.cuh tcgen05-product.cu

constexpr unsigned ROWS = 128;
constexpr unsigned DEPTH = 64;
constexpr unsigned DEPTH_PER_MMA = 16;

static_assert(A_ROW_BYTES == 2 * DEPTH && B_ROW_BYTES == 2 * DEPTH, "each operand is one swizzled panel");
static_assert(SUM_COLUMNS == ROWS && SUM_COLUMN + SUM_COLUMNS <= TENSOR_COLUMNS, "the sums lie in the allocation");

// f32 sums of bf16 products; N and M.
constexpr unsigned INSTRUCTION = 1 << 4 | 1 << 7 | 1 << 10 | ROWS / 8 << 17 | ROWS / 16 << 24;

// An operand with the 128-byte swizzle, whose groups of eight rows are 1,024 bytes apart.
__device__ unsigned long long descriptor(unsigned address) {
    return (address & 0x3ffff) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 46 | 2ull << 61;
}

// Orders the threads' ordinary and tensor-memory operations alike.
__device__ void synchronise() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
    __syncthreads();
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(ROWS) product(const uint4* a, const uint4* b, float* d) {
    extern __shared__ __align__(SHARED_ALIGNMENT) unsigned char shared[];
    const unsigned base = static_cast<unsigned>(__cvta_generic_to_shared(shared));
    const unsigned warp = threadIdx.x / 32;

    if (warp == 0) {
        asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
                     :: "r"(base + TENSOR_ADDRESS_OFFSET), "n"(TENSOR_COLUMNS) : "memory");
        asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
    }
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(base + DONE_OFFSET) : "memory");
    }
    for (unsigned offset = 16 * threadIdx.x; offset < A_BYTES; offset += 16 * ROWS) {
        const unsigned swizzled = offset ^ (offset >> A_SWIZZLE_SHIFT & A_SWIZZLE_MASK);
        *reinterpret_cast<uint4*>(shared + A_OFFSET + swizzled) = a[offset / 16];
        *reinterpret_cast<uint4*>(shared + B_OFFSET + swizzled) = b[offset / 16];
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    synchronise();

    const unsigned allocation = *reinterpret_cast<const unsigned*>(shared + TENSOR_ADDRESS_OFFSET);
    const unsigned sums = allocation + SUM_ADDRESS;
    if (threadIdx.x == 0) {
        for (unsigned k = 0; k < DEPTH; k += DEPTH_PER_MMA) {
            asm volatile("{ .reg .pred add; setp.ne.u32 add, %4, 0;\n"
                         "tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, add; }"
                         :: "r"(sums), "l"(descriptor(base + A_OFFSET + 2 * k)),
                            "l"(descriptor(base + B_OFFSET + 2 * k)), "r"(INSTRUCTION), "r"(k) : "memory");
        }
        asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                     :: "r"(base + DONE_OFFSET) : "memory");
    }
    for (unsigned done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(base + DONE_OFFSET) : "memory");
    }
    synchronise();

    // The operands are dead now, and the plan has put the staging tile over them.
    auto staged_row = [&](unsigned row) {
        return reinterpret_cast<unsigned*>(shared + STAGING_OFFSET + row * STAGING_ROW_BYTES);
    };
    for (unsigned column = 0; column < SUM_COLUMNS; ++column) {
        unsigned bits;
        asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];\n"
                     "tcgen05.wait::ld.sync.aligned;"
                     : "=r"(bits) : "r"(sums + (32 * warp << 16) + column) : "memory");
        staged_row(threadIdx.x)[column] = bits;
    }
    synchronise();

    for (unsigned row = 0; row < ROWS; ++row) {
        d[row * ROWS + threadIdx.x] = __uint_as_float(staged_row(row)[threadIdx.x]);
    }
    if (warp == 0) {
        asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" :: "r"(allocation), "n"(TENSOR_COLUMNS));
    }
}
