// Instructions of sm_90a.
#include <cuda_fp16.h>

using Barrier = unsigned long long;
struct __align__(64) TensorMap { char opaque[128]; };  // a matrix and the shape of its tiles, encoded by the host

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The shuffle shows the compiler that a whole warp agrees. If in doubt, it would wait for each wgmma in turn.
__device__ int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// A barrier ends a phase once it has had all its arrivals, and all the bytes that it was told to expect.
__device__ void set_up(Barrier& barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ void arrive(Barrier& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

__device__ void arrive_and_expect(Barrier& barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// The same barrier in another block of the cluster.
__device__ void arrive_in_block(Barrier& barrier, int block) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(&barrier)), "r"(block)
                 : "memory");
}

__device__ bool has_ended(Barrier& barrier, int phase) {
    int answer;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(answer) : "r"(shared_address(&barrier)), "r"(phase & 1) : "memory");
    return answer;
}

// Phase -1 counts as ended. A mistake in the counting would wait for ever, so after some seconds this gives up.
__device__ void wait_for(Barrier& barrier, int phase) {
    if (has_ended(barrier, phase)) return;
    for (long long start = clock64(); !has_ended(barrier, phase);) {
        // Without the wait before the trap, the compiler adds its own, and then runs every wgmma on its own.
        if (clock64() - start > 1ll << 32) asm volatile("wgmma.wait_group.sync.aligned 0; trap;");
    }
}

__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__device__ void sync_warpgroup(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// The tensor memory accelerator (TMA) copies a whole tile for one thread, swizzles it, and tells a barrier.
__device__ void load_tile(half* to, const TensorMap& map, int row, int col, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(col), "r"(row), "r"(shared_address(&barrier)) : "memory");
}

// To the same place, and the same barrier, in both blocks of a cluster.
__device__ void load_tile_for_both(half* to, const TensorMap& map, int row, int col, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(col), "r"(row), "r"(shared_address(&barrier)),
                 "h"((unsigned short)0b11) : "memory");
}

__device__ void store_tile(const TensorMap& map, int row, int col, const half* from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(col), "r"(row), "r"(shared_address(from)) : "memory");
}

// Until the stores have read their shared memory, which may then be used again.
template <int STORES>
__device__ void wait_for_all_stores_but() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STORES) : "memory");
}

__device__ void show_writes_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Rounds a warp's 16 x 16 sums to fp16, and stores them as four 8 x 8 matrices. Each lane points at one row.
__device__ void store_matrices(half* row, const float* sums) {
    half2 pairs[4];
    for (int i = 0; i < 4; i++) pairs[i] = __floats2half2_rn(sums[2 * i], sums[2 * i + 1]);
    const unsigned* bits = (const unsigned*)pairs;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3]) : "memory");
}

// Where a tile is, that 8 of its rows take 1024 bytes, and that it has the TMA's 128-byte swizzle.
__device__ unsigned long long describe(const half* tile) {
    return (shared_address(tile) & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define ALL_SUMS SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80), SIXTEEN(96), SIXTEEN(112)

// If the sums start undefined, or as constants, the compiler may doubt their registers and wait after every wgmma.
__device__ void clear(float (&sums)[128]) {
#pragma unroll
    for (int i = 0; i < 128; i++) asm volatile("mov.b32 %0, 0;" : "=f"(sums[i]));
}

// Four warps start sums (64 x 256) += a (64 x 16) times b (16 x 256), reading both from shared memory.
__device__ void wgmma(float (&sums)[128], unsigned long long a, unsigned long long b, int keep_sums) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127}, "
        "%128, %129, keep, 1, 1, 0, 0; }"
        : ALL_SUMS : "l"(a), "l"(b), "r"(keep_sums));
}

// The same for tiles that are 64 deep, as one group. The first product overwrites the sums, unless they are kept.
__device__ void start_multiplying(float (&sums)[128], const half* a_tile, const half* b_tile, bool keep_sums) {
    unsigned long long a = describe(a_tile), b = describe(b_tile);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i++) wgmma(sums, a + 2 * i, b + 2 * i, keep_sums || i);  // a unit is 16 bytes
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Naming the sums keeps the compiler from reading them before the wait.
template <int GROUPS>
__device__ void wait_for_all_products_but(float (&sums)[128]) {
    asm volatile("wgmma.wait_group.sync.aligned %128;" : ALL_SUMS : "n"(GROUPS) : "memory");
}
