// Enough of CUDA to run a kernel on the host, where sanitizers can watch it. Thread blocks run one after another,
// and a block's threads take turns from barrier to barrier. A shuffle is a barrier of the whole block.

#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __noinline__
#define __shared__ static
#define __launch_bounds__(threads)

struct Index { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static Index threadIdx, blockIdx, blockDim, gridDim;

inline int min(int a, int b) { return a < b ? a : b; }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
template <typename T> T atomicAdd(T* place, T value) { return (*place += value) - value; }
template <typename T> void atomicOr(T* place, T value) { *place |= value; }

namespace host {
constexpr int MOST_THREADS = 1024, STACK_BYTES = 32 << 10;
static ucontext_t scheduler, threads[MOST_THREADS];
static std::vector<char> stacks((size_t)MOST_THREADS * STACK_BYTES);
static bool is_finished[MOST_THREADS];
static unsigned exchanged[MOST_THREADS];
static std::function<void()> kernel;

inline void run_thread() {
    kernel();
    is_finished[threadIdx.x] = true;
}

inline void run_block() {
    for (unsigned i = 0; i < blockDim.x; i++) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {&stacks[(size_t)i * STACK_BYTES], 0, STACK_BYTES};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], run_thread, 0);
        is_finished[i] = false;
    }
    // The last thread goes first, so that none can rely on an earlier one having run.
    for (bool any = true; any;) {
        any = false;
        for (unsigned i = blockDim.x; i--;) {
            if (is_finished[i]) continue;
            threadIdx.x = i, any = true;
            swapcontext(&scheduler, &threads[i]);
        }
    }
}
}  // namespace host

inline void __syncthreads() { swapcontext(&host::threads[threadIdx.x], &host::scheduler); }

inline unsigned __shfl_xor_sync(unsigned, unsigned value, int step) {
    host::exchanged[threadIdx.x] = value;
    __syncthreads();
    value = host::exchanged[threadIdx.x ^ step];
    __syncthreads();
    return value;
}

inline bool __syncthreads_or(unsigned value) {
    host::exchanged[threadIdx.x] = value;
    __syncthreads();
    for (unsigned i = 0; i < blockDim.x; i++) value |= host::exchanged[i];
    __syncthreads();
    return value;
}

inline void launch(Index grid, unsigned threads, std::function<void()> kernel) {
    gridDim = grid, blockDim = {threads, 1}, host::kernel = kernel;
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) host::run_block();
}
