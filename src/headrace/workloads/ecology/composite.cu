// Statistics of each pixel's values in each period.
//
// A thread takes one pixel, so a warp reads consecutive addresses, and blockIdx.y walks the periods. One pass over
// the batch gives the count, the sum and the extremes, and a second the deviations. For the median or a percentile
// the thread halves a range of keys, moving each end to a value that is present, which takes about log2(count)
// passes. They run over the thread's column of shared memory (STAGED), or over the batch again where a period is too
// long for it.

#include "series.cuh"

#ifndef WANTED
#define WANTED 127  // bits: median, mean, min, max, count, sum, std
#endif
#ifndef PERCENTILES
#define PERCENTILES 1
#endif
#ifndef STAGED
#define STAGED 1
#endif
#ifndef COUNT
#define COUNT unsigned short
#endif

struct Neighbours {
    Key at, next;
};

// The key of a rank, and the one after it; the last is its own next.
// `key(i)` for i below `length` holds `count` keys from `low` to `high`; the others are NO_KEY.
template <class Keys>
__device__ Neighbours keys_from(int rank, Keys key, int length, int count, Key low, Key high) {
    int up_to_high = count;
    Key after_high = high;
    while (low < high) {
        const Key pivot = low + (high - low) / 2;
        Key left = low, right = high;
        int up_to_pivot = 0;
#pragma unroll 4
        for (int i = 0; i < length; ++i) {
            const Key found = key(i);
            if (found <= pivot) {
                ++up_to_pivot;
                left = max(left, found);
            } else {
                right = min(right, found);
            }
        }
        if (up_to_pivot <= rank) {
            low = right;
            continue;
        }
        high = left, after_high = right, up_to_high = up_to_pivot;
        if (up_to_pivot == rank + 1) break;
    }
    return {high, up_to_high > rank + 1 ? high : after_high};
}

extern "C" __global__ void composite(SERIES_PARAMETERS, const int* __restrict__ starts, long long periods,
                                     VALUE* medians, VALUE* means, VALUE* minima, VALUE* maxima, COUNT* counts,
                                     VALUE* sums, VALUE* deviations, const double* __restrict__ quantiles,
                                     VALUE* percentiles) {
    extern __shared__ Key staged[];
    const long long pixel = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const Series series{values, mask, keep, pixels};
    Key* const own = staged + threadIdx.x;

    for (int period = blockIdx.y; period < periods; period += gridDim.y) {
        const int first = starts[period], length = starts[period + 1] - first;
        int count = 0;
        double sum = 0;
        Key low = NO_KEY, high = 0;
#pragma unroll 4
        for (int i = 0; i < length; ++i) {
            const VALUE value = series.at(first + i, pixel);
            if (value != value) continue;
            const Key key = key_of(value);
            if (STAGED) own[count * blockDim.x] = key;
            ++count, sum += value, low = min(low, key), high = max(high, key);
        }

        const long long place = period * pixels + pixel;
        const auto physical = [&](double value) { return (VALUE)(count ? value * scale + offset : NOT_A_NUMBER); };
        const auto from_shared = [&](int i) { return own[i * blockDim.x]; };
        const auto from_batch = [&](int i) {
            const VALUE value = series.at(first + i, pixel);
            return value == value ? key_of(value) : NO_KEY;
        };
        const auto ranked = [&](int rank) {
            return STAGED ? keys_from(rank, from_shared, count, count, low, high)
                          : keys_from(rank, from_batch, length, count, low, high);
        };
        if (WANTED & 1) {
            const Neighbours middle = ranked((count - 1) / 2);
            medians[place] = physical(halfway(middle.at, count % 2 ? middle.at : middle.next));
        }
        for (int i = 0; i < PERCENTILES; ++i) {
            const double position = __dmul_rn(max(count - 1, 0), quantiles[i]), share = position - (int)position;
            const Neighbours found = ranked((int)position);
            const double below = value_of(found.at), above = value_of(found.next), gap = above - below;
            percentiles[i * periods * pixels + place] =
                physical(share < 0.5 ? below + gap * share : above - gap * (1 - share));
        }
        if (WANTED & 2) means[place] = physical(sum / count);
        if (WANTED & 4) minima[place] = physical(value_of(scale < 0 ? high : low));
        if (WANTED & 8) maxima[place] = physical(value_of(scale < 0 ? low : high));
        if (WANTED & 16) counts[place] = count;
        if (WANTED & 32) sums[place] = (VALUE)(count ? sum * scale + count * offset : NOT_A_NUMBER);
        if (WANTED & 64) {
            const double mean = sum / count;
            double squares = 0;
            for (int i = 0; i < length; ++i) {
                const double value = series.at(first + i, pixel);
                if (value == value) squares += (value - mean) * (value - mean);
            }
            deviations[place] = (VALUE)(sqrt(squares / count) * fabs(scale));
        }
    }
}
