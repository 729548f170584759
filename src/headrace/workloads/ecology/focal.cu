// Mean, standard deviation and extremes in a moving window that skips NaN.
//
// A thread takes RUN outputs in one column, so a warp reads and writes consecutive addresses. It summarises each
// input row of its windows once and merges that summary into every window that holds the row. The input carries
// its halo, so there is no edge case. A window's terms are added in the same order wherever it lies in the batch.

#ifndef VALUE
#define VALUE float
#endif
#ifndef WANTED
#define WANTED 15  // bits: mean, std, min, max
#endif
#ifndef ROWS
#define ROWS 5
#endif
#ifndef COLUMNS
#define COLUMNS 5
#endif
#ifndef RUN
#define RUN 8
#endif

#define NOT_A_NUMBER __int_as_float(0x7fc00000)

// Deviations are taken from `pivot`, the first valid value, so that large values lose no digits to their squares.
// Fields that WANTED does not need are compiled away.
struct Summary {
    int count = 0;
    double sum = 0, pivot = 0, deviations = 0, squares = 0;
    VALUE low = NOT_A_NUMBER, high = NOT_A_NUMBER;

    __device__ void add(VALUE value) {
        low = fmin(low, value), high = fmax(high, value);
        if (value != value) return;
        if (!count++) pivot = value;
        const double deviation = value - pivot;
        sum += value, deviations += deviation, squares = fma(deviation, deviation, squares);
    }

    __device__ void merge(const Summary& row) {
        if (!count) pivot = row.pivot;
        const double gap = row.count ? row.pivot - pivot : 0;
        const double moved = fma((double)row.count, gap, row.deviations);
        squares += fma(gap, moved + row.deviations, row.squares);
        count += row.count, sum += row.sum, deviations += moved;
        low = fmin(low, row.low), high = fmax(high, row.high);
    }

    __device__ double std() const {
        const double variance = fma(-deviations, deviations / count, squares) / count;
        return variance < 0 ? 0 : sqrt(variance);
    }
};

extern "C" __global__ void focal(const VALUE* __restrict__ padded, long long rows, long long columns,
                                 long long min_valid, long long keep_nan, double scale, double offset, VALUE* means,
                                 VALUE* stds, VALUE* minima, VALUE* maxima) {
    const unsigned across = (columns + blockDim.x - 1) / blockDim.x;
    const unsigned down = (rows + blockDim.y * RUN - 1) / (blockDim.y * RUN);
    const long long layer = blockIdx.x / across / down, width = columns + COLUMNS - 1;
    const long long top = ((long long)(blockIdx.x / across % down) * blockDim.y + threadIdx.y) * RUN;
    const long long column = (long long)(blockIdx.x % across) * blockDim.x + threadIdx.x;
    if (column >= columns || top >= rows) return;
    const VALUE* const corner = padded + (layer * (rows + ROWS - 1) + top) * width + column;
    const int outputs = min(rows - top, (long long)RUN);

    Summary windows[RUN];
#pragma unroll(ROWS * COLUMNS <= 49 ? RUN + ROWS - 1 : 1)
    for (int y = 0; y < RUN + ROWS - 1; ++y) {
        // Past the batch's last row, the last is read again for windows that are never written.
        const VALUE* const values = corner + min(y, outputs + ROWS - 2) * width;
        Summary row;
#pragma unroll(COLUMNS <= 16 ? COLUMNS : 8)
        for (int x = 0; x < COLUMNS; ++x) row.add(values[x]);
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (i <= y && y < i + ROWS) windows[i].merge(row);
    }

#pragma unroll
    for (int i = 0; i < RUN; ++i) {
        if (i >= outputs) break;
        const Summary& window = windows[i];
        bool valid = window.count >= min_valid;
        if (keep_nan) {
            const VALUE centre = corner[(i + ROWS / 2) * width + COLUMNS / 2];
            valid &= centre == centre;
        }
        const auto result = [&](double value) { return valid ? (VALUE)value : (VALUE)NOT_A_NUMBER; };
        const long long place = (layer * rows + top + i) * columns + column;
        if (WANTED & 1) means[place] = result(fma(window.sum / window.count, scale, offset));
        if (WANTED & 2) stds[place] = result(window.std() * fabs(scale));
        if (WANTED & 4) minima[place] = result(fma((double)(scale < 0 ? window.high : window.low), scale, offset));
        if (WANTED & 8) maxima[place] = result(fma((double)(scale < 0 ? window.low : window.high), scale, offset));
    }
}
