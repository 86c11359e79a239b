// Instructions for a main loop with little bookkeeping.

// The shuffle shows the compiler that a whole warp agrees.
__device__ int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a warp. Unlike after a test of threadIdx, the compiler then knows that it is only one.
__device__ bool is_elected() {
    int answer;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p; }" : "=r"(answer));
    return answer;
}

// Fetches a tensor map before the TMA first needs it.
__device__ void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

template <int STAGES>
__device__ void set_up_stages(Barrier* full, Barrier* empty, int consumers) {
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(full + stage)));
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(empty + stage)), "r"(consumers));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Like sync_cluster, but without waiting for this thread's writes to global memory.
__device__ void meet_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
