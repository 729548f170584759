// One 1-D convolution of a C-contiguous (outer, length + TAPS - 1, inner) array, whose halo is already in place.
//
// A thread takes RUN consecutive outputs along the axis, so it reads and widens each input once for all of them.
// Consecutive threads take consecutive `inner` positions, then the next run, then the next `outer`. Every output
// adds its taps in the same order, in float64. Each value is read from memory once and written once; the overlap
// between runs comes from the caches.

#ifndef SOURCE
#define SOURCE float
#endif
#ifndef TARGET
#define TARGET float
#endif
#ifndef TAPS
#define TAPS 7
#endif
#ifndef RUN
#define RUN 8
#endif
#ifndef INDEX
#define INDEX unsigned int  // holds the number of threads; 64-bit division is several times slower
#endif

// `taps` is already flipped.
extern "C" __global__ void convolve(const SOURCE* __restrict__ padded, const double* __restrict__ taps,
                                    TARGET* __restrict__ out, long long outer, long long length, long long inner) {
    const INDEX thread = (INDEX)blockIdx.x * blockDim.x + threadIdx.x, runs = (length + RUN - 1) / RUN;
    const INDEX line = thread / (INDEX)inner, sheet = line / runs;
    if (sheet >= outer) return;
    const long long across = thread - line * (INDEX)inner, first = (long long)(line - sheet * runs) * RUN;
    const SOURCE* const source = padded + (sheet * (length + TAPS - 1) + first) * inner + across;
    TARGET* const target = out + (sheet * length + first) * inner + across;
    const int outputs = min(length - first, (long long)RUN);

    double sums[RUN] = {};
#pragma unroll(TAPS <= 32 ? RUN + TAPS - 1 : 4)
    for (int step = 0; step < RUN + TAPS - 1; ++step) {
        const double value = step < outputs + TAPS - 1 ? source[step * inner] : 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (i <= step && step < i + TAPS) sums[i] = fma(taps[step - i], value, sums[i]);
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i)
        if (i < outputs) target[i * inner] = sums[i];
}
