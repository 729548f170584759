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
#define __launch_bounds__(...)

struct Index { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static Index threadIdx, blockIdx, blockDim, gridDim;

inline int min(int a, int b) { return a < b ? a : b; }
inline int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
inline unsigned __brev(unsigned value) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (value >> bit & 1) << (31 - bit);
    return reversed;
}
inline unsigned __byte_perm(unsigned value, unsigned, unsigned) { return __builtin_bswap32(value); }  // For 0x0123.
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
template <typename T, typename V> T atomicAdd(T* place, V value) { return (*place += value) - value; }
template <typename T> void atomicOr(T* place, T value) { *place |= value; }
template <typename T> void atomicXor(T* place, T value) { *place ^= value; }
template <typename T> void atomicMin(T* place, T value) { *place = value < *place ? value : *place; }

namespace host {
constexpr int MOST_THREADS = 1024, STACK_BYTES = 32 << 10;
static ucontext_t scheduler, threads[MOST_THREADS];
static std::vector<char> stacks((size_t)MOST_THREADS * STACK_BYTES);
static bool is_finished[MOST_THREADS];
static unsigned exchanged[2][MOST_THREADS], turns[MOST_THREADS];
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
        is_finished[i] = false, turns[i] = 0;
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

// Every thread's value. Exchanges take turns at two tables, so one barrier serves.
inline const unsigned* exchange(unsigned value) {
    unsigned* values = host::exchanged[host::turns[threadIdx.x]++ % 2];
    values[threadIdx.x] = value;
    __syncthreads();
    return values;
}

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return exchange(value)[threadIdx.x / 32 * 32 + (lane & 31)]; }
inline unsigned __shfl_xor_sync(unsigned all, unsigned value, int step) { return __shfl_sync(all, value, threadIdx.x ^ step); }
inline unsigned __shfl_up_sync(unsigned all, unsigned value, int step) {
    return __shfl_sync(all, value, threadIdx.x - (threadIdx.x % 32 >= step ? step : 0));
}

inline unsigned __ballot_sync(unsigned, bool is_set) {
    const unsigned* values = exchange(is_set) + threadIdx.x / 32 * 32;
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; lane++) ballot |= values[lane] << lane;
    return ballot;
}

inline bool __syncthreads_or(unsigned value) {
    const unsigned* values = exchange(value);
    for (unsigned i = 0; i < blockDim.x; i++) value |= values[i];
    return value;
}

inline void launch(Index grid, unsigned threads, std::function<void()> kernel) {
    gridDim = grid, blockDim = {threads, 1}, host::kernel = kernel;
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) host::run_block();
}
