// Instructions for any-shape.cu: for a tile of any width BN, and for clusters of any shape.

// The shuffle shows the compiler that a whole warp agrees.
__device__ int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a warp. Unlike after a test of threadIdx, the compiler then knows that it is only one.
__device__ bool is_elected() {
    int answer;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p; }" : "=r"(answer));
    return answer;
}

// Fetches a tensor map before the TMA first needs it.
__device__ void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A wgmma names only the first BN / 2 of a thread's 128 sums, and the compiler drops the rest.
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_144 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_160 SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_176 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_192 SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_208 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUMS_224 SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_240 SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUMS_256 SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SHAPE_AND_SUMS_OF(N) "m64n" #N "k16.f32.f16.f16 {" SUMS_##N "}"
#define SHAPE_AND_SUMS(N) SHAPE_AND_SUMS_OF(N)

__device__ void start_multiplying_tile(float (&sums)[128], const half* a_tile, const half* b_tile, bool keep_sums) {
    unsigned long long a = describe(a_tile), b = describe(b_tile);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %130, 0; wgmma.mma_async.sync.aligned." SHAPE_AND_SUMS(BN)
                     ", %128, %129, keep, 1, 1, 0, 0; }"
                     : ALL_SUMS : "l"(a + 2 * i), "l"(b + 2 * i), "r"(int(keep_sums || i)));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// To the same place, and the same barrier, in each block of the cluster that has its bit in `blocks`.
__device__ void load_tile_for(int blocks, half* to, const TensorMap& map, int row, int col, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(col), "r"(row), "r"(shared_address(&barrier)),
                 "h"((unsigned short)blocks) : "memory");
}

// The same place in the shared memory of another block of the cluster.
__device__ float4 read_from_block(const float* place, int block) {
    float4 four;
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %4, %5;"
                 "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there]; }"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "r"(shared_address(place)), "r"(block));
    return four;
}

// As store_matrices, but each lane points at what was a column.
__device__ void store_matrices_transposed(half* row, const float* sums) {
    half2 pairs[4];
    for (int i = 0; i < 4; i++) pairs[i] = __floats2half2_rn(sums[2 * i], sums[2 * i + 1]);
    const unsigned* bits = (const unsigned*)pairs;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(row)), "r"(bits[0]), "r"(bits[1]), "r"(bits[2]), "r"(bits[3]) : "memory");
}

__device__ void store_as_halves(half* to, float4 four) {
    half2 pairs[] = {__floats2half2_rn(four.x, four.y), __floats2half2_rn(four.z, four.w)};
    *(uint2*)to = *(uint2*)pairs;
}

template <int COUNT>
__device__ void set_up_all(Barrier* barriers, int arrivals) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barriers + i)), "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

template <int THREADS>
__device__ void sync_consumers() { asm volatile("bar.sync 8, %0;" ::"n"(THREADS) : "memory"); }

// Like sync_cluster, but without waiting for this thread's writes to global memory.
__device__ void meet_in_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Like sync_cluster, but it orders only shared memory, which saves half a microsecond.
__device__ void sync_shared_in_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208  // which brought these fences
    sync_cluster();
#else
    asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;"
                 "barrier.cluster.wait; fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#endif
}
