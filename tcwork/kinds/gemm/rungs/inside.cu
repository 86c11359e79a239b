// One thread asks for whole tiles, and one or two warpgroups of four warps each multiply 64 x BN of C.
constexpr int BK = 64, PIECE = 64 * 64;
constexpr int ROOM = 4 * (128 + 256) * BK;  // for the stages: smaller tiles get more of them
constexpr int SHARED_BYTES = (ROOM + 4 * PIECE) * sizeof(half) + 256;  // with the barriers

// Down and across a band of tiles, so that the blocks at work share their rows of A and of B in the L2 cache.
template <int BM>
__device__ int2 place(unsigned tile, unsigned rows, unsigned cols) {
    constexpr unsigned BAND = 2048 / BM;
    unsigned top = tile / (BAND * cols) * BAND, height = min(BAND, rows - top), within = tile - top * cols;
    return {int(within / height), int(top + within % height)};
}

// The last tile is moved back to end at the edge. Where it overlaps its neighbor, both store the same values.
template <int TILE>
__device__ int start_of(int index, int size) { return max(0, min(index * TILE, size - TILE)); }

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

template <int STAGES>
struct Turn {
    int stage = 0, phase = 0;
    __device__ void next() { if (++stage == STAGES) stage = 0, phase ^= 1; }
};

template <int BM, int BN, int BLOCKS>  // in a cluster
__device__ __forceinline__ void multiply(const TensorMap& a, const TensorMap& b, const TensorMap& c,
                                         int m, int n, int k) {
    constexpr int GROUPS = BM / 64, STAGE = (BM + BN) * BK, STAGES = ROOM / STAGE;
    extern __shared__ __align__(1024) half tiles[];  // in each stage, BM rows of A and then BN rows of B
    Barrier *full = (Barrier*)(tiles + ROOM + 4 * PIECE), *empty = full + STAGES;
    int warp = warp_number(), group = warp / 4, rank = blockIdx.x % 2;
    int rows = (m + BM - 1) / BM, cols = (n + BN - 1) / BN, steps = (k + BK - 1) / BK;
    if (BLOCKS == 2) rows += rows % 2;  // the two blocks take tiles one above the other
    if (group == GROUPS && is_elected()) prefetch(a), prefetch(b), prefetch(c);
    if (warp == 0 && is_elected()) set_up_stages<STAGES>(full, empty, GROUPS * BLOCKS);
    int2 first = place<BM>(min(int(blockIdx.x), rows * cols - 1), rows, cols);
    if (BLOCKS == 2) meet_in_cluster();
    else __syncthreads();

    Turn<STAGES> turn;
    auto produce = [&](int2 at) {
        // From a matrix that is smaller than a tile, the host asks for fewer rows. The other sums are never stored.
        int loaded_rows = min(BM, m) + BLOCKS * min(BN / BLOCKS, n);
        int row = start_of<BM>(at.y, m), col = start_of<BN>(at.x, n);
#pragma unroll 1
        for (int step = 0; step < steps; step++, turn.next()) {
            half* stage = tiles + turn.stage * STAGE;
            Barrier& landed = full[turn.stage];
            wait_for(empty[turn.stage], turn.phase ^ 1);
            arrive_and_expect(landed, loaded_rows * BK * sizeof(half));
            load_tile(stage, a, row, step * BK, landed);
            if (BLOCKS == 1) load_tile(stage + BM * BK, b, col, step * BK, landed);
            else load_tile_for_both(stage + (BM + rank * BN / 2) * BK, b, col + rank * BN / 2, step * BK, landed);
        }
    };
    auto release = [&](int stage) {
        if (BLOCKS == 1 && threadIdx.x % 128 == 0) arrive(empty[stage]);
        if (BLOCKS == 2 && threadIdx.x % 128 < 2) arrive_in_block(empty[stage], threadIdx.x % 128);
    };
    auto consume = [&](int2 at) {
        int row = start_of<BM>(at.y, m), col = start_of<BN>(at.x, n);
        float sums[BN / 2];
        int last = 0;
#pragma unroll 1
        for (int step = 0; step < steps; step++, turn.next()) {
            const half* stage = tiles + turn.stage * STAGE;
            wait_for(full[turn.stage], turn.phase);
            start_multiplying(sums, stage + 64 * group * BK, stage + BM * BK, step > 0);
            wait_for_all_products_but<1>(sums);  // the Tensor Cores always have the next one waiting
            if (step > 0) release(last);
            last = turn.stage;
        }
        wait_for_all_products_but<0>(sums);
        release(last);
        store_sums<BN>(sums, tiles + ROOM + 2 * group * PIECE, c, row + 64 * group, col);
    };

    // Each role has its own loop over the tiles. The compiler then knows that a whole warp has the same counters.
    auto place_of = [&](int tile) { return tile == blockIdx.x ? first : place<BM>(tile, rows, cols); };
    if (group == GROUPS) {
        if (is_elected())
            for (int tile = blockIdx.x; tile < rows * cols; tile += gridDim.x) produce(place_of(tile));
    } else {
        for (int tile = blockIdx.x; tile < rows * cols; tile += gridDim.x) consume(place_of(tile));
        wait_for_all_stores_but<0>();
    }
    if (BLOCKS == 2) __syncwarp(), meet_in_cluster();  // neither may leave while the other can reach its barriers
}

// The host chooses among these. The threads are the consumers, and the producer's warp.
#define SIGNATURE const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, \
                  const __grid_constant__ TensorMap c, int m, int n, int k
#define KERNEL(BM, BN)                                                                        \
    __device__ int geometry_##BM##x##BN[] = {BM, BN, 2 * BM + 32, SHARED_BYTES};              \
    extern "C" __global__ void __launch_bounds__(2 * BM + 32)                                 \
    gemm_wgmma_inside_##BM##x##BN##x1(SIGNATURE) { multiply<BM, BN, 1>(a, b, c, m, n, k); }   \
    extern "C" __global__ void __launch_bounds__(2 * BM + 32) __cluster_dims__(2)             \
    gemm_wgmma_inside_##BM##x##BN##x2(SIGNATURE) { multiply<BM, BN, 2>(a, b, c, m, n, k); }
KERNEL(128, 256) KERNEL(128, 192) KERNEL(128, 128) KERNEL(64, 192) KERNEL(64, 128) KERNEL(64, 64)
