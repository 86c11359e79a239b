// The body of the rungs from `edges` to `split`. The host compiles it for each shape, with these macros:
//   BM, BN        the rows and columns of a block's tile
//   DOWN, ACROSS  a cluster's blocks one above the other share their loads of B, and those side by side share A's
//   SPLITS        how many blocks of a cluster divide K between them
//   SWAPPED       A and B have changed places, so that M gets the finer steps of BN, and C is stored transposed
//   ONE_TILE      the grid has a block for each tile; otherwise the blocks are persistent
//   UNIFORM, INSIDE  the ideas of the rungs with those names

constexpr int BK = 64, PIECE = 64 * 64, SHARERS = DOWN * ACROSS;
constexpr int GROUPS = BM / 64, THREADS = 128 * GROUPS + 32;  // a warpgroup for each 64 rows, and the producer's warp
constexpr int SHARED_BYTES = 227 * 1024, BUFFERS = SPLITS == 1 ? 2 * GROUPS * PIECE : 0, STAGE = (BM + BN) * BK;
constexpr int FITTING = ((SHARED_BYTES - 1024) / sizeof(half) - BUFFERS) / STAGE;  // the barriers take the last KB
constexpr int STAGES = FITTING < 16 ? FITTING : 16;
static_assert(SPLITS > 1 || BN >= 64 || SWAPPED, "the TMA stores whole rows of 128 bytes");
static_assert(SPLITS == 1 || (ONE_TILE && INSIDE), "the partial sums overwrite the stages, and start inside C");

// A tile's column (x) and row (y). Tiles are numbered down and then across a band of 2,048 rows of C, so that the
// blocks at work share their rows of A and of B in the L2 cache.
__device__ int2 place(unsigned tile, unsigned rows, unsigned cols) {
    constexpr unsigned BAND = 2048 / (DOWN * BM);      // rows of tiles in a band
    unsigned top = tile / (BAND * cols) * BAND;        // the first of them, in this tile's band
    unsigned height = min(BAND, rows - top);           // the last band may be lower
    unsigned within = tile - top * cols;               // the tile's number in its band
    return {int(within / height), int(top + within % height)};
}

// The last tile moves back to end at the edge. Where it overlaps its neighbor, both store the same values.
__device__ int start_inside(int index, int tile, int size) { return max(0, min(index * tile, size - tile)); }
__device__ int start_of(int i, int tile, int size) { return INSIDE ? start_inside(i, tile, size) : i * tile; }
// From a matrix that is smaller than a tile, the host asks for fewer rows. The other sums are never stored.
__device__ int rows_loaded(int tile, int size) { return INSIDE ? min(tile, size) : tile; }

// A warpgroup stores its 64 x BN sums in pieces of 64 x 64, through two buffers. The TMA writes the last ones out
// while the next tile is multiplied.
__device__ void store_sums(const float (&sums)[128], half* buffers, const TensorMap& c, int row, int col) {
    constexpr int WIDTH = BN < 64 ? BN : 64, PIECES = (BN + 63) / 64;
    int group = threadIdx.x / 128, warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    bool is_first = threadIdx.x % 128 == 0;
    if (is_first && PIECES % 2) wait_for_all_stores_but<0>();  // the last tile's last piece was in the first buffer
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
        half* buffer = buffers + piece % 2 * PIECE;
        int left = start_inside(piece, WIDTH, BN);  // the piece's first column; a thread has a sum for every two
        if (is_first) wait_for_all_stores_but<1>();
        sync_warpgroup(group);
#pragma unroll
        for (int j = 0; j < WIDTH / 16; j++) {
            // A warp stores its 16 rows of the j-th 16 columns as four 8 x 8 matrices, of which the second and the
            // fourth are the lower ones. Each lane points at one line of a matrix: a chunk of 16 bytes.
            int is_lower = lane / 8 % 2, is_right = lane / 16;
            int row_of_8 = 2 * warp + is_lower, col_of_8 = 2 * j + is_right;
            int line = 8 * (SWAPPED ? col_of_8 : row_of_8) + lane % 8, chunk = SWAPPED ? row_of_8 : col_of_8;
            half* swizzled = buffer + line * 64 + (chunk ^ lane % 8) * 8;  // as the TMA expects
            if (SWAPPED) store_matrices_transposed(swizzled, sums + left / 2 + 8 * j);
            else store_matrices(swizzled, sums + left / 2 + 8 * j);
        }
        show_writes_to_tma();
        sync_warpgroup(group);
        if (is_first) store_tile(c, SWAPPED ? col + left : row, SWAPPED ? row : col + left, buffer);
    }
}

// A block's partial sums lie in shared memory as they will in C, with rows padded against bank conflicts.
constexpr int C_ROWS = SWAPPED ? BN : BM, C_COLS = SWAPPED ? BM : BN, LD = C_COLS + (SWAPPED ? 4 : 8);

// Puts this block's sums where the other splits can read them.
__device__ void share_sums(const float (&sums)[128], float* partial, int m) {
    int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16 + lane / 4;  // a warp has 16 rows, and 4 lanes share one
    sync_consumers<128 * GROUPS>();  // every warpgroup has finished with the stages
    if (top >= m) return;
#pragma unroll
    for (int i = 0; i < BN / 2; i += 2) {  // in each 8 columns, a thread has two sums in its row and two 8 rows below
        int row = top + i / 2 % 2 * 8, col = i / 4 * 8 + lane % 4 * 2;
        if (SWAPPED) partial[col * LD + row] = sums[i], partial[(col + 1) * LD + row] = sums[i + 1];
        else *(float2*)(partial + row * LD + col) = {sums[i], sums[i + 1]};
    }
}

// Each split adds up its share of the tile, from the shared memory of all of them. The order is fixed, unlike that of
// atomics, so results are repeatable.
__device__ void add_partial_sums(const float* partial, half* c, int c_rows, int c_cols, int sharer) {
    constexpr int FOURS = C_COLS / 4;  // a thread takes four columns at a time
#pragma unroll 1
    for (unsigned i = blockIdx.z * THREADS + threadIdx.x; i < min(C_ROWS, c_rows) * FOURS; i += SPLITS * THREADS) {
        int row = i / FOURS, col = i % FOURS * 4;
        float4 parts[SPLITS], sum = {};
#pragma unroll
        for (int split = 0; split < SPLITS; split++)
            parts[split] = read_from_block(partial + row * LD + col, split * SHARERS + sharer);
#pragma unroll
        for (float4 part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        if (col < c_cols) store_as_halves(c + row * c_cols + col, sum);
    }
}

// The stage that a thread uses next, and the parity of its round through the stages.
struct Turn {
    int stage = 0, phase = 0;
    __device__ void next() { if (++stage == STAGES) stage = 0, phase ^= 1; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
#if DOWN * ACROSS * SPLITS > 1
__cluster_dims__(DOWN, ACROSS, SPLITS)
#endif
gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap c,
     half* c_data, int m, int n, int k) {
    extern __shared__ __align__(1024) half tiles[];  // in each stage, BM rows of A and then BN rows of B
    Barrier *full = (Barrier*)(tiles + STAGES * STAGE + BUFFERS), *empty = full + STAGES;
    int warp = warp_number(), group = warp / 4;
    // A small matmul takes 3 us in all, so four warps share the set-up.
    if (group == GROUPS && is_elected()) prefetch(a), prefetch(b);
    if (warp == 0 && is_elected()) set_up_all<STAGES>(full, 1);
    if (warp == 1 && is_elected()) set_up_all<STAGES>(empty, GROUPS * SHARERS);
    if (warp == 2 && SPLITS == 1 && is_elected()) prefetch(c);

    // These counts are rounded up. Past an edge, the TMA reads zeros and writes nothing.
    int rows = (m - 1) / (DOWN * BM) + 1, cols = (n - 1) / (ACROSS * BN) + 1;  // of the clusters' tiles
    unsigned steps = unsigned(k + BK - 1) / BK;

    // This block's place in its cluster. The hardware numbers the blocks down first, then across, then by split.
    int down = blockIdx.x % DOWN, across = blockIdx.y % ACROSS, split = SPLITS > 1 ? blockIdx.z : 0;
    int first_sharer = split * SHARERS;  // the number of the first block that has the same part of K
    int first_step = steps * split / SPLITS, end_step = steps * (split + 1) / SPLITS;
    auto corner_of = [&](int tile) {  // the first column (x) and row (y) of this block's part of a cluster's tile
        int2 at = ONE_TILE ? int2{int(blockIdx.y / ACROSS), tile} : place(tile, rows, cols);
        return int2{start_of(at.x * ACROSS + across, BN, n), start_of(at.y * DOWN + down, BM, m)};
    };
    int first_tile = blockIdx.x / DOWN;
    int2 first = corner_of(first_tile);  // computed while the barriers are set up
    if (SHARERS > 1) meet_in_cluster();
    else __syncthreads();

    Turn turn;
    auto produce = [&](int2 corner) {
        // A block loads its share of each tile, and the TMA multicasts that to the blocks in a mask.
        constexpr int A_ROWS = BM / ACROSS, B_ROWS = BN / DOWN;
        // The masks of the cluster's first column and first row. With 2 x 2 blocks, they are 0011 and 0101.
        constexpr int COLUMN = (1 << DOWN) - 1, ROW = ((1 << SHARERS) - 1) / COLUMN;
        int arriving_rows = ACROSS * rows_loaded(A_ROWS, m) + DOWN * rows_loaded(B_ROWS, n);
#pragma unroll 1
        for (int step = first_step; step < end_step; step++, turn.next()) {
            half *a_tile = tiles + turn.stage * STAGE, *b_tile = a_tile + BM * BK;
            Barrier& landed = full[turn.stage];
            wait_for(empty[turn.stage], turn.phase ^ 1);
            arrive_and_expect(landed, arriving_rows * BK * sizeof(half));
            if (DOWN == 1) load_tile(b_tile, b, corner.x, step * BK, landed);
            else load_tile_for(COLUMN << (first_sharer + across * DOWN), b_tile + down * B_ROWS * BK, b,
                               corner.x + down * B_ROWS, step * BK, landed);
            if (ACROSS == 1) load_tile(a_tile, a, corner.y, step * BK, landed);
            else load_tile_for(ROW << (first_sharer + down), a_tile + across * A_ROWS * BK, a,
                               corner.y + across * A_ROWS, step * BK, landed);
        }
    };

    auto release = [&](int stage) {  // to every block that loads into it
        int thread = threadIdx.x % 128;
        if (SHARERS == 1 && thread == 0) arrive(empty[stage]);
        if (SHARERS > 1 && thread < SHARERS) arrive_in_block(empty[stage], first_sharer + thread);
    };
    auto consume = [&](int2 corner) {
        float sums[128];
        clear(sums);
        int last = 0;
#pragma unroll 1
        for (int step = first_step; step < end_step; step++, turn.next()) {
            const half* stage = tiles + turn.stage * STAGE;
            wait_for(full[turn.stage], turn.phase);
            start_multiplying_tile(sums, stage + 64 * group * BK, stage + BM * BK, step > first_step);
            wait_for_all_products_but<1>(sums);  // the Tensor Cores always have the next one waiting
            if (step > first_step) release(last);
            last = turn.stage;
        }
        wait_for_all_products_but<0>(sums);
        if (!ONE_TILE) release(last);
        if (SPLITS > 1) share_sums(sums, (float*)tiles, m);
        else store_sums(sums, tiles + STAGES * STAGE + 2 * group * PIECE, c, corner.y + 64 * group, corner.x);
    };

    int stride = ONE_TILE ? 1 : gridDim.x / DOWN, end_tile = ONE_TILE ? first_tile + 1 : rows * cols;
    auto corner = [&](int tile) { return tile == first_tile ? first : corner_of(tile); };
    if (!UNIFORM) {  // one loop for both roles, as in the rungs below
        for (int tile = first_tile; tile < end_tile; tile += stride) {
            if (group < GROUPS) consume(corner(tile));
            else if (threadIdx.x == 128 * GROUPS) produce(corner(tile));
        }
    } else if (group < GROUPS) {  // with a loop for each role, the compiler knows that a warp has the same counters
        for (int tile = first_tile; tile < end_tile; tile += stride) consume(corner(tile));
    } else {
        if (is_elected())
            for (int tile = first_tile; tile < end_tile; tile += stride) produce(corner(tile));
        __syncwarp();
    }

    if (SPLITS == 1) wait_for_all_stores_but<0>();
    if (SPLITS > 1) {
        sync_shared_in_cluster();
        int sharer = across * DOWN + down;
        if (SWAPPED) add_partial_sums((float*)tiles, c_data + first.x * m + first.y, n, m, sharer);
        else add_partial_sums((float*)tiles, c_data + first.y * n + first.x, m, n, sharer);
    }
    if (SHARERS * SPLITS > 1) meet_in_cluster();  // none may leave while another can reach its shared memory
}
