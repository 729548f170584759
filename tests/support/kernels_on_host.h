// What kernels_on_host.py puts around a kernel. Its arguments come from standard input, and go back when it is done.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define __device__
#define __global__
#define __shared__

struct Index { unsigned x, y; };
static Index threadIdx, blockIdx, blockDim, gridDim;

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T __ldg(const T* place) { return *place; }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }

struct Buffer {
    void* start;
    long long bytes;
    template <class T> operator T*() const { return (T*)start; }
};
using Buffers = Buffer[300];

template <class Kernel> void serve(Kernel kernel) {
    long long head[4];
    Buffers given;
    fread(head, 8, 4, stdin);
    gridDim = {(unsigned)head[0], (unsigned)head[1]}, blockDim = {(unsigned)head[2], 1};
    for (int i = 0; i < head[3]; ++i) fread(&given[i].bytes, 8, 1, stdin);
    for (int i = 0; i < head[3]; ++i) fread(given[i].start = malloc(given[i].bytes), 1, given[i].bytes, stdin);
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) kernel(given);
    for (int i = 0; i < head[3]; ++i) fwrite(given[i].start, 1, given[i].bytes, stdout);
}
