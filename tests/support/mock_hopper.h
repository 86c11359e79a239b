// The functions of hopper.cuh on the CPU, with a thread for each of a block's. It checks indices and waits, not speed.
// Loads land as early as they may, and wgmma and stores read as late as they may, so a missing wait gives wrong values.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstdlib>
#include <deque>
#include <functional>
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
using std::min;
using half = _Float16;
struct int2 { int x, y; };
struct Index { int x; };
struct TensorMap { half* data; long columns, rows, row_bytes, tile_rows; };
using Pending = std::deque<std::function<void()>>;

half tiles[227 * 512];
Index blockIdx, gridDim;
std::barrier<>*whole_block, *warpgroups[2];
thread_local Index threadIdx;
thread_local Pending products, stores;

void __syncthreads() { whole_block->arrive_and_wait(); }
void sync_warpgroup(int group) { warpgroups[group]->arrive_and_wait(); }
int warpgroup() { return threadIdx.x / 128; }
void show_writes_to_tma() {}
int swizzled(int row, int col) { return row * 64 + (col / 8 ^ row % 8) * 8 + col % 8; }
void finish_all_but(Pending& pending, size_t left) {
    for (; pending.size() > left; pending.pop_front()) pending.front()();
}

struct Barrier { std::mutex lock; std::atomic<int> phase; int arrivals, missing, bytes; };
void set_up(Barrier& barrier, int arrivals) {
    barrier.phase = barrier.bytes = 0, barrier.arrivals = barrier.missing = arrivals;
}
void count(Barrier& barrier, int arrivals, int bytes) {
    std::lock_guard locked(barrier.lock);
    barrier.missing -= arrivals, barrier.bytes += bytes;
    if (barrier.missing || barrier.bytes) return;
    barrier.missing = barrier.arrivals, barrier.phase++, barrier.phase.notify_all();
}
void arrive(Barrier& barrier) { count(barrier, 1, 0); }
void arrive_and_expect(Barrier& barrier, int bytes) { count(barrier, 1, bytes); }
void wait_for(Barrier& barrier, int phase) {
    for (int now; ((now = barrier.phase) & 1) == (phase & 1);) barrier.phase.wait(now);
}

half* element(const TensorMap& map, int row, int col) {
    return row < map.rows && col < map.columns ? map.data + row * map.row_bytes / 2 + col : nullptr;
}
void load_tile(half* to, const TensorMap& map, int row, int col, Barrier& barrier) {
    if ((to - tiles) % 512) abort();  // the swizzle repeats every 1024 bytes
    for (int i = 0; i < map.tile_rows * 64; i++) {
        half* from = element(map, row + i / 64, col + i % 64);
        to[swizzled(i / 64, i % 64)] = from ? *from : 0;
    }
    count(barrier, 0, -128 * map.tile_rows);
}
void store_tile(const TensorMap& map, int row, int col, const half* from) {
    stores.push_back([=] {
        for (int i = 0; i < map.tile_rows * 64; i++)
            if (half* to = element(map, row + i / 64, col + i % 64)) *to = from[swizzled(i / 64, i % 64)];
    });
}
template <int STORES> void wait_for_all_stores_but() { finish_all_but(stores, STORES); }

// Lanes 8i to 8i + 7 point at the rows of matrix i, and each lane holds two neighbours in every matrix.
void store_matrices(half* row, const float* sums) {
    static half* rows[256];
    rows[threadIdx.x] = row;
    sync_warpgroup(warpgroup());
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 8; i++) rows[threadIdx.x - lane + i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2] = sums[i];
    sync_warpgroup(warpgroup());
}

template <int SUMS> void start_multiplying(float (&sums)[SUMS], const half* a, const half* b, bool keep_sums) {
    products.push_back([=, &sums] {
        for (int i = 0, lane = threadIdx.x % 32; i < SUMS; i++) {
            int row = threadIdx.x % 128 / 32 * 16 + lane / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane % 4 * 2 + i % 2;
            if (!keep_sums) sums[i] = 0;
            for (int j = 0; j < 64; j++) sums[i] += float(a[swizzled(row, j)]) * float(b[swizzled(col, j)]);
        }
    });
}
template <int GROUPS, int SUMS> void wait_for_all_products_but(float (&)[SUMS]) {
    finish_all_but(products, GROUPS);
    sync_warpgroup(warpgroup());
}

using Kernel = void(TensorMap, TensorMap, TensorMap, int, int, int);
extern "C" void launch(Kernel kernel, int blocks, int threads, const TensorMap* maps, int m, int n, int k) {
    alarm(120);  // a deadlock ends the process
    for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        std::barrier<> all(threads), first(128), second(128);
        whole_block = &all, warpgroups[0] = &first, warpgroups[1] = &second;
        std::vector<std::jthread> running;
        for (int i = 0; i < threads; i++)
            running.emplace_back([=] { threadIdx.x = i, kernel(maps[0], maps[1], maps[2], m, n, k); });
    }
    alarm(0);
}
