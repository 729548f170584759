// Weighted sums of each row's features, in float64. LANES threads share a row: 32 where a row's values lie side
// by side, and 1 where a feature's do, so that a warp always reads neighbouring values.

#ifndef VALUE  // of a stored feature; unsigned char where eight are packed in a byte
#define VALUE float
#endif
#ifndef PACKED
#define PACKED 0
#endif
#ifndef OUTPUTS  // sums that one launch keeps
#define OUTPUTS 1
#endif
#ifndef LANES
#define LANES 32
#endif

// `weights` is (OUTPUTS, features). `scores` is (OUTPUTS, rows), and gets NaN where a feature is not finite.
extern "C" __global__ void weigh(const VALUE* __restrict__ values, long long rows, long long columns,
                                 long long row_stride, long long column_stride, const double* __restrict__ weights,
                                 long long features, const double* __restrict__ start, double* __restrict__ scores) {
    const long long row = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / LANES;
    if (row >= rows) return;  // The lanes of a row leave together.
    const int lane = threadIdx.x % LANES;

    double sums[OUTPUTS] = {};
    for (int column = lane; column < columns; column += LANES) {
        const VALUE value = values[row * row_stride + column * column_stride];
#if PACKED
        for (unsigned bits = value; bits; bits &= bits - 1) {
            const int feature = 8 * column + __ffs(bits) - 1;
#pragma unroll
            for (int output = 0; output < OUTPUTS; ++output)
                if (feature < features) sums[output] += weights[output * features + feature];
        }
#else
        const double finite = value + (value - value);  // NaN for an infinity
#pragma unroll
        for (int output = 0; output < OUTPUTS; ++output) sums[output] += finite * weights[output * features + column];
#endif
    }
#pragma unroll
    for (int output = 0; output < OUTPUTS; ++output) {
        for (int gap = LANES / 2; gap; gap /= 2) sums[output] += __shfl_down_sync(~0u, sums[output], gap);
        if (lane == 0) scores[output * rows + row] = sums[output] + start[output];
    }
}
