// NDVI. A block takes EACH x blockDim.x consecutive pixels, a thread every blockDim.x-th of them.
// Each pixel is two values read and one float written.

#ifndef VALUE
#define VALUE float
#endif
#ifndef EACH
#define EACH 4
#endif

// Never fused with the addition that follows, so that the CPU and the GPU find the same zero sums.
__device__ inline float product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double product(double a, double b) { return __dmul_rn(a, b); }

extern "C" __global__ void ndvi(const VALUE* __restrict__ reds, const VALUE* __restrict__ nirs,
                                float* __restrict__ out, long long pixels, VALUE red_gain, VALUE red_shift,
                                VALUE nir_shift) {
    const long long first = (long long)blockIdx.x * blockDim.x * EACH + threadIdx.x;
#pragma unroll
    for (int step = 0; step < EACH; ++step) {
        const long long pixel = first + step * blockDim.x;
        if (pixel >= pixels) return;
        const VALUE red = product(reds[pixel], red_gain) + red_shift, nir = nirs[pixel] + nir_shift;
        out[pixel] = nir + red == 0 ? __int_as_float(0x7fc00000) : (float)((nir - red) / (nir + red));
    }
}
