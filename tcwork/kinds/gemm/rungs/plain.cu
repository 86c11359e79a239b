// CUDA cores: one thread for each element of C, with square tiles of A and B in shared memory.
#include <cuda_fp16.h>

constexpr int BM = 32, BN = 32, BK = 32, THREADS = BM * BN, SHARED_BYTES = 0;

extern "C" __global__ void gemm(const half* a, const half* b, half* c, int m, int n, int k) {
    __shared__ float a_tile[BM][BK], b_tile[BN][BK + 1];
    int x = threadIdx.x % BN, y = threadIdx.x / BN, row = blockIdx.y * BM, col = blockIdx.x * BN;
    float sum = 0;
    for (int step = 0; step < k; step += BK) {
        a_tile[y][x] = a[(row + y) * k + step + x];
        b_tile[y][x] = b[(col + y) * k + step + x];
        __syncthreads();
        for (int i = 0; i < BK; i++) sum += a_tile[y][i] * b_tile[x][i];
        __syncthreads();
    }
    c[(row + y) * n + col + x] = sum;
}
