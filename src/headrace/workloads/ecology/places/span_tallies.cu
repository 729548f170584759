// Weighted count, sum, extremes and squared deviations for each zone that is a polygon, in each layer of a
// (layers, pixels) batch. coverage.py describes spans, and has the same sums for the CPU.
//
// A thread walks RUN consecutive spans and sums in registers while the zone stays the same. It adds each stretch to
// the batch's table. The spans are swept twice, the second time for deviations from each zone's mean. blockIdx.y
// walks the layers.

#include "tally.cuh"

#ifndef VALUE
#define VALUE float
#endif
#ifndef BY_AREA
#define BY_AREA 0
#endif
#ifndef RUN
#define RUN 8
#endif

extern "C" __global__ void span_tallies(const VALUE* __restrict__ values, const double* __restrict__ areas,
                                        const long long* __restrict__ spans, const double* __restrict__ shares,
                                        long long span_count, long long zone_count, long long layers,
                                        long long pixels, long long second_sweep, Tally* tallies) {
    const long long first = ((long long)blockIdx.x * blockDim.x + threadIdx.x) * RUN;
    const long long last = first + RUN < span_count ? first + RUN : span_count;

    for (long long layer = blockIdx.y; layer < layers; layer += gridDim.y) {
        Tally* const totals = tallies + layer * zone_count;
        Tally stretch = Tally::none();
        long long zone = -1;
        double mean = 0;
        for (long long span = first; span < last; ++span) {
            if (spans[3 * span] != zone) {
                if (zone >= 0) stretch.add_to(totals[zone]);
                stretch = Tally::none(), zone = spans[3 * span];
                if (second_sweep) mean = totals[zone].sum / totals[zone].count;
            }
            const long long start = spans[3 * span + 1], end = start + spans[3 * span + 2];
            for (long long pixel = start; pixel < end; ++pixel) {
                const double value = values[layer * pixels + pixel];
                const double weight = BY_AREA ? shares[span] * areas[pixel] : shares[span];
                if (value == value) stretch.take(value, weight, second_sweep, mean);
            }
        }
        if (zone >= 0) stretch.add_to(totals[zone]);
    }
}
