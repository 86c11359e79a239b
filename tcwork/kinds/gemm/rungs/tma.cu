// One thread asks for whole tiles, and two warpgroups of four warps each multiply 64 x 256 of C from shared memory.
constexpr int BM = 128, BN = 256, BK = 64, THREADS = 256;
constexpr int STAGE = (BM + BN) * BK;
constexpr int SHARED_BYTES = STAGE * sizeof(half);

__device__ void store_sums(const float (&sums)[128], half* c, int n) {
    // A warp has 16 rows, and 4 lanes share one. In each 8 columns, a lane has two sums there and two 8 rows below.
    c += (threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4) * n + threadIdx.x % 4 * 2;
#pragma unroll
    for (int j = 0; j < BN / 8; j++) {
        *(half2*)&c[8 * j] = __floats2half2_rn(sums[4 * j], sums[4 * j + 1]);
        *(half2*)&c[8 * n + 8 * j] = __floats2half2_rn(sums[4 * j + 2], sums[4 * j + 3]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, half* c, int m, int n, int k) {
    extern __shared__ __align__(1024) half tiles[];  // BM rows of A, then BN rows of B
    __shared__ Barrier full;
    if (threadIdx.x == 0) set_up(full, 1);
    __syncthreads();
    int group = warpgroup(), row = blockIdx.y * BM, col = blockIdx.x * BN;

    float sums[128];
    clear(sums);
    for (int step = 0; step < k / BK; step++) {
        if (threadIdx.x == 0) {
            arrive_and_expect(full, STAGE * sizeof(half));
            load_tile(tiles, a, row, step * BK, full);
            load_tile(tiles + BM * BK, b, col, step * BK, full);
        }
        wait_for(full, step);
        start_multiplying(sums, tiles + 64 * group * BK, tiles + BM * BK, step > 0);
        wait_for_all_products_but<0>(sums);
        __syncthreads();
    }
    store_sums(sums, c + (row + 64 * group) * n + col, n);
}
