// The rungs' headers on the CPU, with a thread for each of a cluster's. It checks indices and waits, not speed.
// Loads land as early as they may, and wgmma and stores read as late as they may, so a missing wait gives wrong values.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unistd.h>
#include <vector>

#define __device__
#define __global__
#define __forceinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(...)
#define __cluster_dims__(...)
using std::max, std::min;
using half = _Float16;
struct int2 { int x, y; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct Index { int x, y, z; };
struct TensorMap { half* data; long columns, rows, row_bytes, tile_rows; };
using Pending = std::deque<std::function<void()>>;

struct Block {
    std::barrier<> all, consumers, warpgroups[3] = {std::barrier<>(128), std::barrier<>(128), std::barrier<>(128)};
    alignas(1024) half shared[240 * 512] = {};  // these barriers are larger than a GPU's
    half* rows[384];
    Block(int threads) : all(threads), consumers(threads - 32) {}
};
std::vector<std::unique_ptr<Block>> cluster;
std::barrier<>* whole_cluster;
Index gridDim;
thread_local Block* block;
thread_local Index blockIdx, threadIdx;
thread_local Pending products, stores;

template <class T> T* in_block(int rank, T* ours) {
    return (T*)((char*)cluster[rank]->shared + ((char*)ours - (char*)block->shared));
}
void __syncthreads() { block->all.arrive_and_wait(); }
void __syncwarp() {}
void meet_in_cluster() { whole_cluster->arrive_and_wait(); }
void sync_shared_in_cluster() { meet_in_cluster(); }
template <int> void sync_consumers() { block->consumers.arrive_and_wait(); }
float4 read_from_block(const float* place, int rank) { return *(float4*)in_block(rank, place); }
void store_as_halves(half* to, float4 four) { to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w; }
void sync_warpgroup(int group) { block->warpgroups[group].arrive_and_wait(); }
int warpgroup() { return threadIdx.x / 128; }
int warp_number() { return threadIdx.x / 32; }
bool is_elected() { return threadIdx.x % 32 == 0; }
void prefetch(const TensorMap&) {}
void clear(float (&)[128]) {}
void show_writes_to_tma() {}
int swizzled(int row, int col) { return row * 64 + (col / 8 ^ row % 8) * 8 + col % 8; }
void finish_all_but(Pending& pending, size_t left) {
    for (; pending.size() > left; pending.pop_front()) pending.front()();
}

struct Barrier { std::mutex lock; std::atomic<int> phase; int arrivals, missing, bytes; };
void set_up(Barrier& barrier, int arrivals) {
    barrier.phase = barrier.bytes = 0, barrier.arrivals = barrier.missing = arrivals;
}
template <int COUNT> void set_up_all(Barrier* barriers, int arrivals) {
    for (int i = 0; i < COUNT; i++) set_up(barriers[i], arrivals);
}
void count(Barrier& barrier, int arrivals, int bytes) {
    std::lock_guard locked(barrier.lock);
    barrier.missing -= arrivals, barrier.bytes += bytes;
    if (barrier.missing || barrier.bytes) return;
    barrier.missing = barrier.arrivals, barrier.phase++, barrier.phase.notify_all();
}
void arrive(Barrier& barrier) { count(barrier, 1, 0); }
void arrive_in_block(Barrier& barrier, int rank) { arrive(*in_block(rank, &barrier)); }
void arrive_and_expect(Barrier& barrier, int bytes) { count(barrier, 1, bytes); }
void wait_for(Barrier& barrier, int phase) {
    for (int now; ((now = barrier.phase) & 1) == (phase & 1);) barrier.phase.wait(now);
}

half* element(const TensorMap& map, int row, int col) {
    return row < map.rows && col < map.columns ? map.data + row * map.row_bytes / 2 + col : nullptr;
}
void load_tile(half* to, const TensorMap& map, int row, int col, Barrier& barrier) {
    if (size_t(to) % 1024) abort();  // the swizzle repeats every 1024 bytes
    for (int i = 0; i < map.tile_rows * 64; i++) {
        half* from = element(map, row + i / 64, col + i % 64);
        to[swizzled(i / 64, i % 64)] = from ? *from : 0;
    }
    count(barrier, 0, -128 * map.tile_rows);
}
void load_tile_for(int blocks, half* to, const TensorMap& map, int row, int col, Barrier& barrier) {
    for (int rank = 0; blocks >> rank; rank++)
        if (blocks >> rank & 1) load_tile(in_block(rank, to), map, row, col, *in_block(rank, &barrier));
}
void store_tile(const TensorMap& map, int row, int col, const half* from) {
    if (col % 8) abort();  // a row must start at a multiple of 16 bytes
    stores.push_back([=] {
        for (int i = 0; i < map.tile_rows * 64; i++)
            if (half* to = element(map, row + i / 64, col + i % 64)) *to = from[swizzled(i / 64, i % 64)];
    });
}
template <int STORES> void wait_for_all_stores_but() { finish_all_but(stores, STORES); }

// Lanes 8i to 8i + 7 point at the rows of matrix i, and each lane holds two neighbours in every matrix.
void store_matrices(half* row, const float* sums, bool is_transposed = false) {
    half** rows = block->rows;
    rows[threadIdx.x] = row;
    sync_warpgroup(warpgroup());
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 8; i++) {
        int line = lane / 4, place = lane % 4 * 2 + i % 2;
        if (is_transposed) std::swap(line, place);
        rows[threadIdx.x - lane + i / 2 * 8 + line][place] = sums[i];
    }
    sync_warpgroup(warpgroup());
}
void store_matrices_transposed(half* row, const float* sums) { store_matrices(row, sums, true); }

template <int SUMS = 128> void start_multiplying(float (&sums)[128], const half* a, const half* b, bool keep_sums) {
    products.push_back([=, &sums] {
        for (int i = 0, lane = threadIdx.x % 32; i < SUMS; i++) {
            int row = threadIdx.x % 128 / 32 * 16 + lane / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane % 4 * 2 + i % 2;
            if (!keep_sums) sums[i] = 0;
            for (int j = 0; j < 64; j++) sums[i] += float(a[swizzled(row, j)]) * float(b[swizzled(col, j)]);
        }
    });
}
#define start_multiplying_tile start_multiplying<BN / 2>
template <int GROUPS> void wait_for_all_products_but(float (&)[128]) {
    finish_all_but(products, GROUPS);
    sync_warpgroup(warpgroup());
}

using Kernel = void(TensorMap, TensorMap, TensorMap, int, int, int);
using PlannedKernel = void(TensorMap, TensorMap, TensorMap, half*, int, int, int);
void run_cluster(Index first, Index size, int threads, std::function<void()> body) {
    int blocks = size.x * size.y * size.z;
    std::barrier<> all(blocks * threads);
    whole_cluster = &all, cluster.clear();
    for (int rank = 0; rank < blocks; rank++) cluster.push_back(std::make_unique<Block>(threads));
    std::vector<std::jthread> running;
    for (int i = 0; i < blocks * threads; i++)
        running.emplace_back([=, rank = i / threads] {
            block = cluster[rank].get(), threadIdx.x = i % threads;
            blockIdx = {first.x + rank % size.x, first.y + rank / size.x % size.y, first.z + rank / (size.x * size.y)};
            body();
        });
}
extern "C" void launch(void* kernel, const Index* grid, const Index* size, int threads, const TensorMap* maps, half* c,
                       int m, int n, int k) {
    alarm(120);  // a deadlock ends the process
    gridDim = *grid;
    if (grid->x % size->x || grid->y % size->y || grid->z != size->z) abort();
    for (int y = 0; y < grid->y; y += size->y)
        for (int x = 0; x < grid->x; x += size->x)
            run_cluster({x, y, 0}, *size, threads, [=] {
                if (c) ((PlannedKernel*)kernel)(maps[0], maps[1], maps[2], c, m, n, k);
                else ((Kernel*)kernel)(maps[0], maps[1], maps[2], m, n, k);
            });
    alarm(0);
}
