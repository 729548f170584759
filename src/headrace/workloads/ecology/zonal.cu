// Count, sum, extremes and squared deviations for each zone, in each layer of a (layers, pixels) batch.
//
// A thread walks RUN consecutive pixels and sums in registers while the zone stays the same. It adds each stretch
// to the block's table in shared memory (STAGED), which the block adds to the batch's table at the end; where zones
// are too many for that, they are also too many to contend, and it adds to the batch's table directly. The batch is
// swept twice, the second time for deviations from each zone's mean. blockIdx.y walks the layers.

#include "places/tally.cuh"

#ifndef VALUE
#define VALUE float
#endif
#ifndef ZONE
#define ZONE unsigned short
#endif
#ifndef STAGED
#define STAGED 1
#endif
#ifndef BY_AREA
#define BY_AREA 0
#endif
#ifndef RUN
#define RUN 16
#endif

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

extern "C" __global__ void zonal(const VALUE* __restrict__ values, const double* __restrict__ areas,
                                 const ZONE* __restrict__ zones, const ZONE* __restrict__ ids, long long id_count,
                                 long long layers, long long pixels, long long second_sweep, Tally* tallies) {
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
            stretch.take(value, BY_AREA ? areas[pixel] : 1.0, second_sweep, mean);
        }
        if (place >= 0) stretch.add_to(table[place]);

        if (STAGED) {
            __syncthreads();
            for (int i = threadIdx.x; i < id_count; i += blockDim.x) staged[i].add_to(totals[i]);
        }
    }
}
