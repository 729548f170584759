// The 12 monthly normals of a series. A thread takes one pixel of a (steps, pixels) array, and blockIdx.y is the
// month, so a warp reads consecutive addresses. It follows `_normals` in normals.py.

#ifndef VALUE
#define VALUE float
#endif

extern "C" __global__ void normals(const VALUE* __restrict__ values, long long pixels, double scale, double offset,
                                   const long long* __restrict__ steps, const long long* __restrict__ starts,
                                   const double* __restrict__ weights, const double* __restrict__ factors,
                                   double* __restrict__ out) {
    const long long pixel = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    double total = 0, weight = 0;
    for (long long i = starts[blockIdx.y]; i < starts[blockIdx.y + 1]; ++i) {
        const long long step = steps[i];
        const double value = values[step * pixels + pixel];
        if (value - value != 0) continue;  // NaN or infinite
        total += (value * scale + offset) * factors[step];
        weight += weights[step];
    }
    out[blockIdx.y * pixels + pixel] = total / weight;
}
