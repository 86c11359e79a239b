// The same wgmma for tiles that are 64, 128 or 192 wide, so that each thread has 32, 64 or 96 sums.
// It is apart from hopper.cuh, since recordings hold the hash of each rung with its headers.
#define SUMS_0 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_64 "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
                "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

__device__ void wgmma(float (&sums)[32], unsigned long long a, unsigned long long b, int keep_sums) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
        SUMS_0 "}, %32, %33, keep, 1, 1, 0, 0; }"
        : SIXTEEN(0), SIXTEEN(16)
        : "l"(a), "l"(b), "r"(keep_sums));
}

__device__ void wgmma(float (&sums)[64], unsigned long long a, unsigned long long b, int keep_sums) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        SUMS_0 ", " SUMS_32 "}, %64, %65, keep, 1, 1, 0, 0; }"
        : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
        : "l"(a), "l"(b), "r"(keep_sums));
}

__device__ void wgmma(float (&sums)[96], unsigned long long a, unsigned long long b, int keep_sums) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %98, 0; wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 {"
        SUMS_0 ", " SUMS_32 ", " SUMS_64 "}, %96, %97, keep, 1, 1, 0, 0; }"
        : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80)
        : "l"(a), "l"(b), "r"(keep_sums));
}

template <int SUMS>
__device__ void start_multiplying(float (&sums)[SUMS], const half* a_tile, const half* b_tile, bool keep_sums) {
    unsigned long long a = describe(a_tile), b = describe(b_tile);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 4; i++) wgmma(sums, a + 2 * i, b + 2 * i, keep_sums || i);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int GROUPS, int SUMS>
__device__ void wait_for_all_products_but(float (&sums)[SUMS]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(GROUPS) : "memory");
#pragma unroll
    for (int i = 0; i < SUMS; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}
