// Which rows of an array are finite, and how many are not.

#ifndef REAL
#define REAL double
#endif

// A warp takes a row.
extern "C" __global__ void mark_finite(
    const REAL* values, long long rows, long long width, bool* finite, unsigned long long* others) {
    const long long row = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
    if (row >= rows) return;
    bool is_finite = true;
    for (long long i = threadIdx.x % 32; i < width; i += 32) is_finite &= (bool)isfinite(values[row * width + i]);
    is_finite = __all_sync(0xffffffffu, is_finite);
    if (threadIdx.x % 32) return;
    finite[row] = is_finite;
    if (!is_finite) atomicAdd(others, 1ull);
}
