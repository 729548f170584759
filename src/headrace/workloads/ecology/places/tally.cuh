// What is known of one zone in one layer, and how threads add to it.

#define INFINITE __longlong_as_double(0x7ff0000000000000ll)

// Floats of one sign are ordered as their bits are, negative ones in reverse.
__device__ inline void lower(double* place, double value) {
    const long long bits = __double_as_longlong(value);
    if (bits >= 0) atomicMin((long long*)place, bits);
    else atomicMax((unsigned long long*)place, (unsigned long long)bits);
}

// The maximum is negated, so that both extremes start at infinity and only fall.
struct Tally {
    double count, sum, squares, low, negated_high;

    __device__ static Tally none() { return {0, 0, 0, INFINITE, INFINITE}; }

    // The first sweep takes all but the squared deviations, which need the zone's mean.
    __device__ void take(double value, double weight, bool second_sweep, double mean) {
        if (second_sweep) {
            squares += weight * (value - mean) * (value - mean);
        } else {
            count += weight, sum += weight * value;
            low = fmin(low, value), negated_high = fmin(negated_high, -value);
        }
    }

    __device__ void add_to(Tally& total) const {
        if (squares != 0) atomicAdd(&total.squares, squares);
        if (count == 0) return;
        atomicAdd(&total.count, count);
        atomicAdd(&total.sum, sum);
        // A stale read can only be too high, which costs an atomic and no more.
        if (low < total.low) lower(&total.low, low);
        if (negated_high < total.negated_high) lower(&total.negated_high, negated_high);
    }
};
