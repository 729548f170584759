// From the chunks of scenes to the chunks of an aligned variable. blockIdx.x is a plane of those, and the blocks of
// threads along y share its pixels, one to a thread. mosaics.py says what planes, sheets and patches are, and taps.py
// what taps are. Sums are in float64, in NumPy's order and without a fused multiply-add.

#ifndef VALUE
#define VALUE float
#endif

struct Plane {
    long long first_sheet, end_sheet, rows, columns;
};
struct Sheet {
    long long first_patch, end_patch, row_taps, row_weights, column_taps, column_weights, needs_centre;
};
struct Patch {
    long long offset, row_stride, column_stride, top, left, bottom, right;
};
constexpr int NEAREST = 0, FIRST = 1, WEIGHTS = 2;

struct Image {
    const Patch *first, *end;
    const VALUE* scenes;
    VALUE gap;

    __device__ bool is_gap(VALUE value) const { return value == gap || value != value; }

    __device__ VALUE at(long long row, long long column) const {
        for (const Patch* p = first; p < end; p++) {
            if (row < p->top || row >= p->bottom || column < p->left || column >= p->right) continue;
            const VALUE value = scenes[p->offset + (row - p->top) * p->row_stride + (column - p->left) * p->column_stride];
            if (!is_gap(value)) return value;
        }
        return gap;
    }
};

__device__ VALUE resampled(const Image& image, const Sheet& sheet, const double* down, const double* across) {
    if (sheet.needs_centre) {
        const VALUE centre = image.at((long long)down[NEAREST], (long long)across[NEAREST]);
        if (!sheet.row_weights || image.is_gap(centre)) return centre;
    }
    double total = 0, total_weight = 0;
    for (int j = 0; j < sheet.row_weights; j++) {
        if (down[WEIGHTS + j] == 0) continue;
        double sum = 0, weight = 0;
        for (int i = 0; i < sheet.column_weights; i++) {
            if (across[WEIGHTS + i] == 0) continue;
            const VALUE value = image.at((long long)down[FIRST] + j, (long long)across[FIRST] + i);
            if (image.is_gap(value)) continue;
            sum = __dadd_rn(sum, __dmul_rn((double)value, across[WEIGHTS + i]));
            weight = __dadd_rn(weight, across[WEIGHTS + i]);
        }
        total = __dadd_rn(total, __dmul_rn(sum, down[WEIGHTS + j]));
        total_weight = __dadd_rn(total_weight, __dmul_rn(weight, down[WEIGHTS + j]));
    }
    return total_weight > 0 ? (VALUE)(total / total_weight) : image.gap;
}

extern "C" __global__ void resample(const long long* words, long long sheets_start, long long patches_start,
                                    long long taps_start, const VALUE* scenes, VALUE* out, long long rows,
                                    long long columns, VALUE gap) {
    const Plane plane = ((const Plane*)words)[blockIdx.x];
    const Sheet* sheets = (const Sheet*)(words + sheets_start);
    const Patch* patches = (const Patch*)(words + patches_start);
    const double* taps = (const double*)(words + taps_start);
    const unsigned width = columns, count = rows * columns;
    for (unsigned n = blockIdx.y * blockDim.x + threadIdx.x; n < count; n += gridDim.y * blockDim.x) {
        const unsigned row = n / width, column = n % width;
        VALUE value = gap;
        const bool is_inside = row < plane.rows && column < plane.columns;
        for (long long s = plane.first_sheet; is_inside && s < plane.end_sheet; s++) {
            const Sheet sheet = sheets[s];
            const Image image = {patches + sheet.first_patch, patches + sheet.end_patch, scenes, gap};
            value = resampled(image, sheet, taps + sheet.row_taps + row * (WEIGHTS + sheet.row_weights),
                              taps + sheet.column_taps + column * (WEIGHTS + sheet.column_weights));
            if (!image.is_gap(value)) break;
        }
        out[blockIdx.x * rows * columns + n] = value;
    }
}
