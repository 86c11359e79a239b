// One thread asks for whole tiles, and two warpgroups of four warps each multiply 64 x 256 of C from shared memory.
constexpr int BM = 128, BN = 256, BK = 64, THREADS = 256 + 32;  // the consumers, and the producer's warp
constexpr int STAGES = 4, STAGE = (BM + BN) * BK;
constexpr int PIECE = 64 * 64;
constexpr int SHARED_BYTES = (STAGES * STAGE + 4 * PIECE) * sizeof(half);

// Down and across a band of tiles, so that the blocks at work share their rows of A and of B in the L2 cache.
__device__ int2 place(int tile, int rows, int cols) {
    constexpr int BAND = 2048 / BM;  // rows of tiles
    // The band's first row, its height (the last band may be lower), and the tile's number within it.
    int top = tile / (BAND * cols) * BAND, height = min(BAND, rows - top), within = tile - top * cols;
    return {within / height, top + within % height};  // the tile's column (x) and row (y)
}

// In pieces of 64 x 64, through two buffers. The TMA writes the last ones out while the next tile is multiplied.
__device__ void store_sums(const float (&sums)[128], half* buffers, const TensorMap& c, int row, int col) {
    // A warp has 16 of the piece's lines. Lanes 0 to 15 point at 16 bytes in each, and the rest at the next 16.
    int group = threadIdx.x / 128, lane = threadIdx.x % 32, line = threadIdx.x % 128 / 32 * 16 + lane % 16;
    bool is_first = threadIdx.x % 128 == 0;
#pragma unroll
    for (int piece = 0; piece < BN / 64; piece++) {
        half* buffer = buffers + piece % 2 * PIECE;
        if (is_first) wait_for_all_stores_but<1>();
        sync_warpgroup(group);
#pragma unroll
        for (int j = 0; j < 4; j++)  // 16 columns at a time, swizzled as the TMA expects
            store_matrices(buffer + line * 64 + ((2 * j + lane / 16) ^ line % 8) * 8, sums + 32 * piece + 8 * j);
        show_writes_to_tma();
        sync_warpgroup(group);
        if (is_first) store_tile(c, row, col + 64 * piece, buffer);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap c,
     int m, int n, int k) {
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
        store_sums(sums, tiles + STAGES * STAGE + 2 * group * PIECE, c, row + 64 * group, col);
    };

    // One block for each multiprocessor, which takes tile after tile. The producer runs ahead into the next.
    for (int tile = blockIdx.x; tile < m / BM * (n / BN); tile += gridDim.x) {
        int2 at = place(tile, m / BM, n / BN);
        if (group < 2) consume(at.y * BM, at.x * BN);
        else if (threadIdx.x == 256) produce(at.y * BM, at.x * BN);
    }
    wait_for_all_stores_but<0>();
}
