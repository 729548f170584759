// Theil-Sen slope and Mann-Kendall test of each pixel's series.
//
// A warp takes one pixel at a time. It packs the valid values and their times into its own row of `scratch`, which
// then stays in the L1 cache. For pairs, each lane holds one point while all lanes read the earlier points
// together. The n(n-1)/2 slopes are never stored: a radix selection computes them again for each 8-bit digit, and
// once at most LISTED of them can still be the median, those are listed in shared memory. That usually makes two
// or three passes over the pairs, for a series of any length. Warps never wait for each other.

#include "series.cuh"

#ifndef WARPS
#define WARPS 8
#endif
#ifndef LISTED
#define LISTED 256
#endif
#ifndef PAIRS
#define PAIRS unsigned int  // holds the number of pairs
#endif
#ifndef SCORE
#define SCORE float  // holds S exactly
#endif
#ifndef COUNT
#define COUNT unsigned short
#endif

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int KEY_BITS = 8 * sizeof(Key), BINS = 256, BINS_PER_LANE = BINS / 32;
#define INFINITE __int_as_float(0x7f800000)

// A time in years is `time + rest`: two floats keep the gap between scenes that are seconds apart.
struct alignas(16) Point {
    VALUE value;
    float time, rest;
};

// A warp's share of shared memory.
struct Workspace {
    PAIRS bins[BINS];
    Key list[LISTED];
    unsigned listed;
};

// The keys that can still be the one sought: those whose leading bits are `prefix`.
struct Candidates {
    Key prefix;
    int open_bits;
    PAIRS rank, count;

    __device__ bool holds(Key key) const { return open_bits == KEY_BITS || key >> open_bits == prefix; }
};

__device__ inline int lane() { return threadIdx.x % 32; }

template <class T>
__device__ T warp_sum(T value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

__device__ inline float slope_of(float rise, float run) { return __fdividef(rise, run); }
__device__ inline double slope_of(double rise, double run) { return rise / run; }

// Each source of keys below calls `visit` once for every key, on some lane.

struct Slopes {
    const Point* points;
    int count;

    template <class Visit>
    __device__ void operator()(Visit visit) const {
        // Tiles are cut from the end, so that the ragged one has the fewest earlier points.
        for (int end = count; end > 1; end -= 32) {
            const Point late = points[max(end - 1 - lane(), 0)];
#pragma unroll 4
            for (int j = 0; j < end - 1; ++j) {
                const Point early = points[j];
                // Times are in order, so this leaves out pairs the wrong way round as well as equal times.
                const VALUE run = ((VALUE)late.time - early.time) + ((VALUE)late.rest - early.rest);
                if (run > 0) visit(key_of(slope_of(late.value - early.value, run)));
            }
        }
    }
};

struct Values {
    const Point* points;
    int count;

    template <class Visit>
    __device__ void operator()(Visit visit) const {
        for (int i = lane(); i < count; i += 32) visit(key_of(points[i].value));
    }
};

struct Listed {
    const Key* keys;
    int count;

    template <class Visit>
    __device__ void operator()(Visit visit) const {
        for (int i = lane(); i < count; i += 32) visit(keys[i]);
    }
};

// Settles the next digit of the key sought.
template <class Keys>
__device__ void narrow(Keys keys, Candidates& found, Workspace& space) {
    for (int i = lane(); i < BINS; i += 32) space.bins[i] = 0;
    __syncwarp();
    const int shift = found.open_bits - 8;
    const Key first = found.prefix << 8;
    keys([&](Key key) {
        const Key digit = (key >> shift) - first;
        if (digit < BINS) atomicAdd(space.bins + digit, (PAIRS)1);
    });
    __syncwarp();

    PAIRS own[BINS_PER_LANE], total = 0;
#pragma unroll
    for (int i = 0; i < BINS_PER_LANE; ++i) total += own[i] = space.bins[lane() * BINS_PER_LANE + i];
    PAIRS through = total;
    for (int step = 1; step < 32; step *= 2) {
        const PAIRS earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane() >= step) through += earlier;
    }
    const int owner = __ffs(__ballot_sync(ALL_LANES, through > found.rank)) - 1;
    PAIRS rank = found.rank - (through - total), count = own[0];
    int digit = 0;
#pragma unroll
    for (int i = 1; i < BINS_PER_LANE; ++i)
        if (rank >= count) rank -= count, count = own[i], digit = i;
    found = {first + owner * BINS_PER_LANE + __shfl_sync(ALL_LANES, digit, owner), shift,
             __shfl_sync(ALL_LANES, rank, owner), __shfl_sync(ALL_LANES, count, owner)};
    __syncwarp();
}

template <class Keys>
__device__ Key next_above(Keys keys, Key floor) {
    Key next = NO_KEY;
    keys([&](Key key) { next = key > floor ? min(next, key) : next; });
    for (int step = 16; step; step /= 2) next = min(next, __shfl_xor_sync(ALL_LANES, next, step));
    return next;
}

template <class Keys>
__device__ double median_of(Keys keys, PAIRS count, Workspace& space) {
    Candidates found{0, KEY_BITS, (count - 1) / 2, count};
    while (found.open_bits && found.count > LISTED) narrow(keys, found, space);

    const Listed list{space.list, found.open_bits ? (int)found.count : 0};
    if (found.open_bits) {
        __syncwarp();
        if (lane() == 0) space.listed = 0;
        __syncwarp();
        keys([&](Key key) {
            if (found.holds(key)) space.list[atomicAdd(&space.listed, 1u)] = key;
        });
        __syncwarp();
        while (found.open_bits) narrow(list, found, space);
    }

    const Key low = found.prefix;
    if (count % 2 || found.rank + 1 < found.count) return value_of(low);
    const Key high = next_above(list, low);
    return halfway(low, high == NO_KEY ? next_above(keys, low) : high);
}

// Copies a pixel's finite values to `points`, in order, and counts them.
__device__ int pack(const Series& series, long long pixel, const double* years, int dates, Point* points) {
    int count = 0;
    __syncwarp();
    for (int first = 0; first < dates; first += 32) {
        const int date = first + lane();
        const VALUE value = date < dates ? series.at(date, pixel) : (VALUE)NOT_A_NUMBER;
        const bool valid = fabs(value) < INFINITE;
        const unsigned valid_lanes = __ballot_sync(ALL_LANES, valid);
        if (valid) {
            const float time = years[date], rest = years[date] - time;
            // Adding zero turns -0 into 0, which has another key.
            points[count + __popc(valid_lanes & ((1u << lane()) - 1))] = {value + 0, time, rest};
        }
        count += __popc(valid_lanes);
    }
    __syncwarp();
    return count;
}

struct Tally {
    long long score;     // S
    long long ties;      // the sum of t(t-1)(2t+5) over groups of t equal values
    long long timeless;  // pairs at the same time
};

__device__ Tally tally(const Point* points, int count) {
    Tally own{0, 0, 0};
    for (int i = count - 1 - lane(); i > 0; i -= 32) {
        const Point late = points[i];
        int rises = 0, equal = 0;
#pragma unroll 4
        for (int j = 0; j < i; ++j) {
            const VALUE early = points[j].value;
            rises += late.value > early, equal += late.value == early;
        }
        own.score += 2 * rises + equal - i;
        own.ties += 6ll * equal * (equal + 2);  // what one more member adds to a group of `equal`
        for (int j = i - 1; j >= 0 && points[j].time == late.time && points[j].rest == late.rest; --j)
            ++own.timeless;
    }
    return {warp_sum(own.score), warp_sum(own.ties), warp_sum(own.timeless)};
}

__device__ inline double time_of(const Point& point) { return (double)point.time + point.rest; }

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    trend(SERIES_PARAMETERS, const double* __restrict__ years, long long dates, Point* scratch, VALUE* slopes,
          VALUE* intercepts, VALUE* taus, VALUE* zs, VALUE* ps, SCORE* scores, COUNT* counts) {
    __shared__ Workspace spaces[WARPS];
    Workspace& space = spaces[threadIdx.x / 32];
    const long long warp = (long long)blockIdx.x * WARPS + threadIdx.x / 32;
    Point* const points = scratch + warp * dates;
    const Series series{values, mask, keep, pixels};

    for (long long pixel = warp; pixel < pixels; pixel += (long long)gridDim.x * WARPS) {
        const int n = pack(series, pixel, years, dates, points);
        const Tally found = tally(points, n);
        const long long pairs = (long long)n * (n - 1) / 2;
        double slope = NOT_A_NUMBER, intercept = NOT_A_NUMBER;
        if (pairs > found.timeless) {
            slope = median_of(Slopes{points, n}, pairs - found.timeless, space);
            const double middle_time = (time_of(points[(n - 1) / 2]) + time_of(points[n / 2])) / 2;
            intercept = median_of(Values{points, n}, n, space) - slope * middle_time;
        }
        if (lane()) continue;

        const double score = n < 2 ? NOT_A_NUMBER : (double)(scale < 0 ? -found.score : found.score);
        const double variance = (2.0 * pairs * (2.0 * n + 5) - found.ties) / 18;
        const double z = score == 0 ? 0 : (score - copysign(1.0, score)) / sqrt(variance);
        slopes[pixel] = slope * scale;
        intercepts[pixel] = intercept * scale + offset;
        taus[pixel] = score / pairs;
        zs[pixel] = z;
        ps[pixel] = erfc(fabs(z) * 0.70710678118654752);
        scores[pixel] = score;
        counts[pixel] = n;
    }
}
