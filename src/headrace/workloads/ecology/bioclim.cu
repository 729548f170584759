// The 19 bioclimatic variables. A thread takes one pixel of three (12, pixels) arrays and works in registers, in
// float64. Each pixel is 36 values read and 19 written, with consecutive threads at consecutive addresses.

#ifndef VALUE
#define VALUE float
#endif
#ifndef RESULT
#define RESULT float
#endif

constexpr int MONTHS = 12, VARIABLES = 19;
using Year = double[MONTHS];

__device__ inline double total(const Year& values) {
    double sum = 0;
#pragma unroll
    for (int m = 0; m < MONTHS; ++m) sum += values[m];
    return sum;
}

__device__ inline double deviation(const Year& values) {
    const double mean = total(values) / MONTHS;
    double squares = 0;
#pragma unroll
    for (int m = 0; m < MONTHS; ++m) squares += (values[m] - mean) * (values[m] - mean);
    return sqrt(squares / (MONTHS - 1));
}

__device__ inline double quarter(const Year& values, int m) {
    return values[m] + values[(m + 1) % MONTHS] + values[(m + 2) % MONTHS];
}

// The sums over the quarter in which `sign * by` is highest, of `by` and of `other`.
struct Quarter {
    double own, other;
};

__device__ inline Quarter extreme_quarter(const Year& by, double sign, const Year& other, double tie) {
    double best = sign * quarter(by, 0), largest = 0;
#pragma unroll
    for (int m = 0; m < MONTHS; ++m) best = fmax(best, sign * quarter(by, m)), largest = fmax(largest, fabs(by[m]));
    Quarter found{quarter(by, 0), quarter(other, 0)};
#pragma unroll
    for (int m = MONTHS - 1; m >= 0; --m)
        if (sign * quarter(by, m) >= best - tie * largest) found = {quarter(by, m), quarter(other, m)};
    return found;
}

extern "C" __global__ void bioclim(const VALUE* __restrict__ precs, const VALUE* __restrict__ tmins,
                                   const VALUE* __restrict__ tmaxs, RESULT* __restrict__ out, long long pixels,
                                   double tie) {
    const long long pixel = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    Year rain, heat;
    double range = 0, hottest = tmaxs[pixel], coldest = tmins[pixel], wettest = precs[pixel], driest = wettest;
    bool missing = false;
#pragma unroll
    for (int m = 0; m < MONTHS; ++m) {
        const double low = tmins[m * pixels + pixel], high = tmaxs[m * pixels + pixel];
        rain[m] = precs[m * pixels + pixel], heat[m] = (low + high) / 2, range += high - low;
        hottest = fmax(hottest, high), coldest = fmin(coldest, low);
        wettest = fmax(wettest, rain[m]), driest = fmin(driest, rain[m]);
        missing |= !isfinite(rain[m] + heat[m]);
    }
    const Quarter wet = extreme_quarter(rain, 1, heat, tie), dry = extreme_quarter(rain, -1, heat, tie);
    const Quarter warm = extreme_quarter(heat, 1, rain, tie), cold = extreme_quarter(heat, -1, rain, tie);
    const double bio[VARIABLES] = {
        total(heat) / MONTHS, range / MONTHS, 100 * (range / MONTHS) / (hottest - coldest), 100 * deviation(heat),
        hottest, coldest, hottest - coldest,
        wet.other / 3, dry.other / 3, warm.own / 3, cold.own / 3,
        total(rain), wettest, driest, 100 * deviation(rain) / (total(rain) / MONTHS + 1),
        wet.own, dry.own, warm.other, cold.other,
    };
#pragma unroll
    for (int i = 0; i < VARIABLES; ++i) out[i * pixels + pixel] = missing ? __int_as_float(0x7fc00000) : bio[i];
}
