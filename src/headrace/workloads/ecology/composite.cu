// Median, mean, extremes and count of each pixel's values in each period.
//
// A thread takes one pixel, so a warp reads consecutive addresses, and blockIdx.y walks the periods. One pass over
// the batch gives everything but the median. For that the thread halves a range of keys, moving each end to a
// value that is present, which takes about log2(count) passes. They run over the thread's column of shared memory
// (STAGED), or over the batch again where a period is too long for it.

#include "series.cuh"

#ifndef WANTED
#define WANTED 31  // bits: median, mean, min, max, count
#endif
#ifndef STAGED
#define STAGED 1
#endif
#ifndef COUNT
#define COUNT unsigned short
#endif

// `key(i)` for i below `length` holds `count` keys from `low` to `high`; the others are NO_KEY.
template <class Keys>
__device__ double median_of(Keys key, int length, int count, Key low, Key high) {
    const int rank = (count - 1) / 2;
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
    return halfway(high, count % 2 || up_to_high > rank + 1 ? high : after_high);
}

extern "C" __global__ void composite(SERIES_PARAMETERS, const int* __restrict__ starts, long long periods,
                                     VALUE* medians, VALUE* means, VALUE* minima, VALUE* maxima, COUNT* counts) {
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
        if (WANTED & 1) {
            const auto from_shared = [&](int i) { return own[i * blockDim.x]; };
            const auto from_batch = [&](int i) {
                const VALUE value = series.at(first + i, pixel);
                return value == value ? key_of(value) : NO_KEY;
            };
            medians[place] = physical(STAGED ? median_of(from_shared, count, count, low, high)
                                             : median_of(from_batch, length, count, low, high));
        }
        if (WANTED & 2) means[place] = physical(sum / count);
        if (WANTED & 4) minima[place] = physical(value_of(scale < 0 ? high : low));
        if (WANTED & 8) maxima[place] = physical(value_of(scale < 0 ? low : high));
        if (WANTED & 16) counts[place] = count;
    }
}
