// Count, sum, extremes and squared deviations for each zone, in each layer of a (layers, pixels) batch.
//
// A thread walks RUN consecutive pixels and sums in registers while the zone stays the same. It adds each stretch
// to the block's table in shared memory (STAGED), which the block adds to the batch's table at the end; where zones
// are too many for that, they are also too many to contend, and it adds to the batch's table directly. The batch is
// swept twice, the second time for deviations from each zone's mean. blockIdx.y walks the layers.

#ifndef VALUE
#define VALUE float
#endif
#ifndef ZONE
#define ZONE unsigned short
#endif
#ifndef STAGED
#define STAGED 1
#endif
#ifndef RUN
#define RUN 16
#endif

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

// `ids` is sorted and holds `zone`.
__device__ inline int position(const ZONE* ids, int count, ZONE zone) {
    int first = 0;
    while (count > 1) {
        const int half = count / 2;
        if (ids[first + half] <= zone) first += half;
        count -= half;
    }
    return first;
}

extern "C" __global__ void zonal(const VALUE* __restrict__ values, const ZONE* __restrict__ zones,
                                 const ZONE* __restrict__ ids, long long id_count, long long layers, long long pixels,
                                 long long second_sweep, Tally* tallies) {
    extern __shared__ Tally staged[];
    const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * RUN;
    const long long last = min(first + RUN, pixels);

    for (long long layer = blockIdx.y; layer < layers; layer += gridDim.y) {
        Tally* const totals = tallies + layer * id_count;
        Tally* const table = STAGED ? staged : totals;
        if (STAGED) {
            for (int i = threadIdx.x; i < id_count; i += blockDim.x) staged[i] = Tally::none();
            __syncthreads();
        }

        Tally stretch = Tally::none();
        int place = -1;
        ZONE current = 0;
        double mean = 0;
        for (long long pixel = first; pixel < last; ++pixel) {
            const ZONE zone = zones[pixel];
            const double value = values[layer * pixels + pixel];
            if (value != value || zone != zone) continue;
            if (place < 0 || zone != current) {
                if (place >= 0) stretch.add_to(table[place]);
                stretch = Tally::none(), current = zone, place = position(ids, id_count, zone);
                if (second_sweep) mean = totals[place].sum / totals[place].count;
            }
            if (second_sweep) {
                stretch.squares += (value - mean) * (value - mean);
            } else {
                stretch.count += 1, stretch.sum += value;
                stretch.low = fmin(stretch.low, value), stretch.negated_high = fmin(stretch.negated_high, -value);
            }
        }
        if (place >= 0) stretch.add_to(table[place]);

        if (STAGED) {
            __syncthreads();
            for (int i = threadIdx.x; i < id_count; i += blockDim.x) staged[i].add_to(totals[i]);
        }
    }
}
