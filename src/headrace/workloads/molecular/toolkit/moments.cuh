// The weighted sums of one frame, for a table of `Columns` columns whose first is the weight.

template <int Columns>
struct Moments {
    static constexpr int TERMS = 3 * Columns + 1;
    double terms[TERMS];

    __device__ double& first(int axis, int column) { return terms[axis * Columns + column]; }
    __device__ double& second() { return terms[TERMS - 1]; }
};

// Segments are added in order, so a frame's sums are the same in any batch.
template <int Columns>
__device__ Moments<Columns> add_segments(const double* partials, long long frame, long long segments) {
    constexpr int TERMS = Moments<Columns>::TERMS;
    Moments<Columns> total = {};
    for (long long segment = frame * segments; segment < (frame + 1) * segments; ++segment) {
#pragma unroll
        for (int term = 0; term < TERMS; ++term) total.terms[term] += partials[segment * TERMS + term];
    }
    return total;
}

// The root of a mean square that rounding may have taken below zero. A frame without one is counted.
__device__ double root_or_nan(double mean_square, unsigned long long* nan_frames) {
    if (isfinite(mean_square)) return sqrt(fmax(mean_square, 0.0));
    atomicAdd(nan_frames, 1ull);
    return nan("");
}
