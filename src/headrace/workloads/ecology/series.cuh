// A batch of (dates, pixels) values under a mask, and integer keys that sort as those values do.

#include "masks.cuh"

#ifndef VALUE
#define VALUE float
#endif

#define SERIES_PARAMETERS                                                                            \
    const VALUE *__restrict__ values, const MASK *__restrict__ mask, const MASK *__restrict__ keep, \
        long long pixels, double scale, double offset

struct Series {
    const VALUE* values;
    const MASK* mask;
    const MASK* keep;
    long long pixels;

    // NaN where the value is missing or masked.
    __device__ VALUE at(int date, long long pixel) const {
        const long long place = date * pixels + pixel;
        const VALUE value = __ldg(values + place);
        if (KEPT == 0 && DROP_BITS == 0) return value;  // There is no mask.
        return is_kept(__ldg(mask + place), keep) ? value : (VALUE)NOT_A_NUMBER;
    }
};

__device__ inline unsigned int key_of(float value) {
    const int bits = __float_as_int(value);
    return bits ^ ((bits >> 31) | 0x80000000u);
}

__device__ inline unsigned long long key_of(double value) {
    const long long bits = __double_as_longlong(value);
    return bits ^ ((bits >> 63) | 0x8000000000000000ull);
}

__device__ inline float value_of(unsigned int key) {
    return __int_as_float(key >> 31 ? key ^ 0x80000000u : ~key);
}

__device__ inline double value_of(unsigned long long key) {
    return __longlong_as_double(key >> 63 ? key ^ 0x8000000000000000ull : ~key);
}

using Key = decltype(key_of(VALUE()));
constexpr Key NO_KEY = ~Key(0);  // above the key of every number

__device__ inline double halfway(Key low, Key high) {
    return 0.5 * (double)value_of(low) + 0.5 * (double)value_of(high);
}
