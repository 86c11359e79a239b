// One thread asks for whole tiles, and one or two warpgroups of four warps each multiply 64 x BN of C.
constexpr int BK = 64, PIECE = 64 * 64;
constexpr int ROOM = 4 * (128 + 256) * BK;  // for the stages: smaller tiles get more of them
constexpr int SHARED_BYTES = (ROOM + 4 * PIECE) * sizeof(half);

// Down and across a band of tiles, so that the blocks at work share their rows of A and of B in the L2 cache.
template <int BM>
__device__ int2 place(int tile, int rows, int cols) {
    constexpr int BAND = 2048 / BM;
    int top = tile / (BAND * cols) * BAND, height = min(BAND, rows - top), within = tile - top * cols;
    return {within / height, top + within % height};
}

// In pieces of 64 x 64, through two buffers. The TMA writes the last ones out while the next tile is multiplied.
template <int BN>
__device__ void store_sums(const float (&sums)[BN / 2], half* buffers, const TensorMap& c, int row, int col) {
    int group = threadIdx.x / 128, lane = threadIdx.x % 32, line = threadIdx.x % 128 / 32 * 16 + lane % 16;
    bool is_first = threadIdx.x % 128 == 0;
    if (is_first && BN / 64 % 2) wait_for_all_stores_but<0>();  // the last tile's last piece was in the first buffer
#pragma unroll
    for (int piece = 0; piece < BN / 64; piece++) {
        half* buffer = buffers + piece % 2 * PIECE;
        if (is_first) wait_for_all_stores_but<1>();
        sync_warpgroup(group);
#pragma unroll
        for (int j = 0; j < 4; j++)  // swizzled, as the TMA expects
            store_matrices(buffer + line * 64 + ((2 * j + lane / 16) ^ line % 8) * 8, sums + 32 * piece + 8 * j);
        show_writes_to_tma();
        sync_warpgroup(group);
        if (is_first) store_tile(c, row, col + 64 * piece, buffer);
    }
}

template <int BM, int BN>
__device__ __forceinline__ void multiply(const TensorMap& a, const TensorMap& b, const TensorMap& c,
                                         int m, int n, int k) {
    constexpr int GROUPS = BM / 64, STAGE = (BM + BN) * BK, STAGES = ROOM / STAGE;
    extern __shared__ __align__(1024) half tiles[];  // in each stage, BM rows of A and then BN rows of B
    __shared__ Barrier full[STAGES], empty[STAGES];
    if (threadIdx.x < STAGES) set_up(full[threadIdx.x], 1), set_up(empty[threadIdx.x], GROUPS);
    __syncthreads();
    int group = warpgroup();
    int turn = 0;  // counts the stages that this thread has been through
    // A tile may reach past an edge: the TMA reads zeros there, and writes nothing.
    int rows = (m + BM - 1) / BM, cols = (n + BN - 1) / BN, steps = (k + BK - 1) / BK;

    auto produce = [&](int row, int col) {
        for (int step = 0; step < steps; step++, turn++) {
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
        float sums[BN / 2];
        for (int step = 0; step < steps; step++, turn++) {
            const half* stage = tiles + turn % STAGES * STAGE;
            wait_for(full[turn % STAGES], turn / STAGES);
            start_multiplying(sums, stage + 64 * group * BK, stage + BM * BK, step > 0);
            wait_for_all_products_but<1>(sums);  // the Tensor Cores always have the next one waiting
            if (step > 0) release(turn - 1);
        }
        wait_for_all_products_but<0>(sums);
        release(turn - 1);
        store_sums<BN>(sums, tiles + ROOM + 2 * group * PIECE, c, row + 64 * group, col);
    };

    // One block for each multiprocessor, which takes tile after tile. The producer runs ahead into the next.
    for (int tile = blockIdx.x; tile < rows * cols; tile += gridDim.x) {
        int2 at = place<BM>(tile, rows, cols);
        if (group < GROUPS) consume(at.y * BM, at.x * BN);
        else if (threadIdx.x == 128 * GROUPS) produce(at.y * BM, at.x * BN);
    }
    wait_for_all_stores_but<0>();
}

// The host chooses among these. The threads are the consumers, and the producer's warp.
#define KERNEL(BM, BN)                                                                                              \
    __device__ int geometry_##BM##x##BN[] = {BM, BN, 2 * BM + 32, SHARED_BYTES};                                    \
    extern "C" __global__ void __launch_bounds__(2 * BM + 32)                                                       \
    gemm_wgmma_tiles_##BM##x##BN(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,          \
                                 const __grid_constant__ TensorMap c, int m, int n, int k) {                        \
        multiply<BM, BN>(a, b, c, m, n, k);                                                                         \
    }
KERNEL(128, 256) KERNEL(128, 192) KERNEL(128, 128) KERNEL(64, 192) KERNEL(64, 128) KERNEL(64, 64)
