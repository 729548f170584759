// Count, sum, squared deviations and range, in float64, NaN left out.
//
// A block of 256 threads takes 64 KiB, 16 bytes at a time. It goes over them twice, the second time about their
// own mean, so nothing cancels; 8- and 16-bit integers need one pass, since their squares add up exactly. One
// block then combines the blocks' rows, in a fixed order. Bytes moved: the input, and again mostly from cache.
// Holding the values in registers instead would leave no room beside a decoder's blocks.

#ifndef VALUE
#define VALUE float
#endif

constexpr int THREADS = 256, LOADS = 16, PER_LOAD = 16 / sizeof(VALUE);
constexpr bool NARROW = sizeof(VALUE) <= 2;
struct __align__(16) Load { VALUE values[PER_LOAD]; };
struct Row { double count, sum, m2, low, high; };

__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000ll); }

// Every thread gets the result.
template <typename Join> __device__ double over_block(double value, Join join) {
    __shared__ double warps[32];
    for (int step = 16; step; step /= 2) value = join(value, __shfl_xor_sync(~0u, value, step));
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < blockDim.x / 32; warp++) value = join(value, warps[warp]);
    return value;
}

struct Add { __device__ double operator()(double a, double b) const { return a + b; } };
struct Least { __device__ double operator()(double a, double b) const { return fmin(a, b); } };
struct Most { __device__ double operator()(double a, double b) const { return fmax(a, b); } };

__device__ Row over_block(Row own) {
    return {over_block(own.count, Add()), over_block(own.sum, Add()), 0, over_block(own.low, Least()),
            over_block(own.high, Most())};
}

// Calls `visit` with each of this thread's values that is not NaN. Only the last block has a ragged end.
template <typename Visit> __device__ void each(const VALUE* values, long long size, Visit visit) {
    if (size >= THREADS * LOADS * PER_LOAD) {
#pragma unroll 4
        for (int i = 0; i < LOADS; i++) {
            const Load load = ((const Load*)values)[i * THREADS + threadIdx.x];
#pragma unroll
            for (int j = 0; j < PER_LOAD; j++)
                if (load.values[j] == load.values[j]) visit(load.values[j]);
        }
    } else {
        for (long long i = threadIdx.x; i < size; i += THREADS)
            if (values[i] == values[i]) visit(values[i]);
    }
}

extern "C" __global__ __launch_bounds__(THREADS) void summarise(const VALUE* values, long long size, Row* rows) {
    const long long first = (long long)blockIdx.x * THREADS * LOADS * PER_LOAD;
    values += first, size -= first;
    int count = 0, narrow_sum = 0;
    long long squares = 0;
    double sum = 0, m2 = 0;
    VALUE low = 0, high = 0;
    each(values, size, [&](VALUE value) {
        low = !count || value < low ? value : low;
        high = !count || value > high ? value : high;
        count++;
        if (NARROW) narrow_sum += value, squares += (unsigned)value * (unsigned)value;
        else sum += value;
    });
    Row row = over_block(
        {(double)count, sum + narrow_sum, 0, count ? low : not_a_number(), count ? high : not_a_number()});
    if (NARROW) {  // Both products stay below 2**62.
        const long long n = row.count, total = row.sum;
        row.m2 = (n * (long long)over_block(squares, Add()) - total * total) / row.count;
    } else {
        const double mean = row.sum / row.count;
        each(values, size, [&](VALUE value) { m2 += (value - mean) * (value - mean); });
        row.m2 = over_block(m2, Add());
    }
    if (threadIdx.x == 0) rows[blockIdx.x] = row;
}

// `total` is a Row followed by the mean.
extern "C" __global__ __launch_bounds__(THREADS) void combine(const Row* rows, long long size, double* total) {
    Row row = {0, 0, 0, not_a_number(), not_a_number()};
    for (long long i = threadIdx.x; i < size; i += blockDim.x) {
        row.count += rows[i].count, row.sum += rows[i].sum;
        row.low = fmin(row.low, rows[i].low), row.high = fmax(row.high, rows[i].high);
    }
    row = over_block(row);
    const double mean = row.sum / row.count;
    double m2 = 0;
    for (long long i = threadIdx.x; i < size; i += blockDim.x) {
        const double gap = rows[i].sum / rows[i].count - mean;
        if (rows[i].count) m2 += rows[i].m2 + rows[i].count * gap * gap;
    }
    row.m2 = over_block(m2, Add());
    if (threadIdx.x == 0) *(Row*)total = row, total[5] = mean;
}
