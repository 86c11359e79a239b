// One thread asks for whole tiles, and two warpgroups of four warps each multiply 64 x 256 of C from shared memory.
constexpr int BM = 128, BN = 256, BK = 64, THREADS = 256 + 32;  // the consumers, and the producer's warp
constexpr int STAGES = 4, STAGE = (BM + BN) * BK;
constexpr int SHARED_BYTES = STAGES * STAGE * sizeof(half);

// Down and across a band of tiles, so that the blocks at work share their rows of A and of B in the L2 cache.
__device__ int2 place(int tile, int rows, int cols) {
    constexpr int BAND = 2048 / BM;  // rows of tiles
    // The band's first row, its height (the last band may be lower), and the tile's number within it.
    int top = tile / (BAND * cols) * BAND, height = min(BAND, rows - top), within = tile - top * cols;
    return {within / height, top + within % height};  // the tile's column (x) and row (y)
}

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
    extern __shared__ __align__(1024) half tiles[];  // in each stage, BM rows of A and then BN rows of B
    __shared__ Barrier full[STAGES], empty[STAGES];
    if (threadIdx.x < STAGES) set_up(full[threadIdx.x], 1), set_up(empty[threadIdx.x], 2);
    __syncthreads();
    int group = warpgroup();
    int turn = 0;  // counts the stages that this thread has been through

    auto produce = [&](int row, int col) {
        for (int step = 0; step < k / BK; step++, turn++) {
            half* stage = tiles + turn % STAGES * STAGE;
            Barrier& landed = full[turn % STAGES];
            wait_for(empty[turn % STAGES], turn / STAGES - 1);
            arrive_and_expect(landed, STAGE * sizeof(half));
            load_tile(stage, a, row, step * BK, landed);
            load_tile(stage + BM * BK, b, col, step * BK, landed);
        }
    };
    auto release = [&](int old_turn) {
        if (threadIdx.x % 128 == 0) arrive(empty[old_turn % STAGES]);
    };
    auto consume = [&](int row, int col) {
        float sums[128];
        clear(sums);
        for (int step = 0; step < k / BK; step++, turn++) {
            const half* stage = tiles + turn % STAGES * STAGE;
            wait_for(full[turn % STAGES], turn / STAGES);
            start_multiplying(sums, stage + 64 * group * BK, stage + BM * BK, step > 0);
            wait_for_all_products_but<1>(sums);  // the Tensor Cores always have the next one waiting
            if (step > 0) release(turn - 1);
        }
        wait_for_all_products_but<0>(sums);
        release(turn - 1);
        store_sums(sums, c + (row + 64 * group) * n + col, n);
    };

    // One block for each multiprocessor, which takes tile after tile. The producer runs ahead into the next.
    for (int tile = blockIdx.x; tile < m / BM * (n / BN); tile += gridDim.x) {
        int2 at = place(tile, m / BM, n / BN);
        if (group < 2) consume(at.y * BM, at.x * BN);
        else if (threadIdx.x == 256) produce(at.y * BM, at.x * BN);
    }
}
