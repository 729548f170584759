// Pair distances by a cell list, in any periodic box.
//
// place_atoms and sort_atoms are a counting sort with a thread for each atom of each frame. They read 12 bytes
// and write 52: the position wrapped into the box, exact (float64) and, in cell order, coarse (float32).
//
// In count_pairs a thread takes one outer atom, and a block's atoms are neighbours in one frame, so they read
// the same inner atoms from cache. Cells along the first box vector lie side by side in the list, so a row of
// them is one run. Distances are float32; the few that rounding could put in the wrong bin are taken again in
// float64. So the counts are those of float64 throughout, whatever the order within a cell.

#ifndef REAL
#define REAL float
#endif
#ifndef ONE_GROUP  // outer and inner are one list: visit each pair once and count it twice
#define ONE_GROUP 1
#endif
#ifndef SHARED_COUNTS  // the bins fit in shared memory
#define SHARED_COUNTS 1
#endif

#include "toolkit/geometry.cuh"

// Bounds the float32 error of a distance, as a share of the box's extent, with a factor of two to spare.
constexpr double COARSE_ERROR = 1e-6;

// Worked out once for each atom: done again, rounding could put one that lies on a face in another cell.
struct Placed {
    Vector wrapped;
    int cell;  // numbered through all the frames
    int tag;
};

// Clamped, so that rounding at a face, or a NaN, still gives a cell.
__device__ int cell_along(double fraction, int cells) { return (int)fmin(fmax(fraction * cells, 0.0), cells - 1.0); }

extern "C" __global__ void place_atoms(
    const REAL* positions, long long frames, long long stored_atoms, double angstroms, const Box* boxes,
    const int* atoms, long long selected, const int* tags, long long cells_x, long long cells_y, long long cells_z,
    Placed* placed, int* sizes, int* has_nan) {
    const int thread = blockIdx.x * blockDim.x + threadIdx.x, frame = thread / (int)selected;
    if (frame >= frames) return;
    const int atom = atoms[thread % (int)selected];
    const REAL* stored = positions + (frame * stored_atoms + atom) * 3;
    const Box box = boxes[frame];
    const Vector position = angstroms * Vector{stored[0], stored[1], stored[2]}, f = box.fractional(position);
    if (!isfinite(dot(f, f))) has_nan[frame] = 1;
    const Vector whole = {floor(f.x), floor(f.y), floor(f.z)}, rest = f - whole;
    const int row = (frame * cells_z + cell_along(rest.z, cells_z)) * cells_y + cell_along(rest.y, cells_y);
    const int cell = row * cells_x + cell_along(rest.x, cells_x);
    // Whole box vectors are taken off, so an atom inside the box keeps its exact position.
    placed[thread] = {position - box.cartesian(whole), cell, tags[atom]};
    atomicAdd(sizes + cell, 1);
}

// `starts` comes in holding the end of each cell, and each atom takes the last free place of its own.
extern "C" __global__ void sort_atoms(long long total, int* starts, float4* coarse, int* order, const Placed* placed) {
    const int thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= total) return;
    const Placed atom = placed[thread];
    const int place = atomicSub(starts + atom.cell, 1) - 1;
    coarse[place] = make_float4(atom.wrapped.x, atom.wrapped.y, atom.wrapped.z, __int_as_float(atom.tag));
    order[place] = thread;
}

#if SHARED_COUNTS
using Count = unsigned int;
#else
using Count = unsigned long long;
#endif

struct Histogram {
    Count* counts;
    int bins;
    double r_max;
    float bins_per_angstrom, doubtful_bins, farthest_squared;
};

struct CellList {
    const int* starts;
    const float4* coarse;
    const int* order;
    const Placed* placed;
};

// Counts the pairs of `atom` with the inner atoms from begin to end, those being moved by `shift`.
__device__ __forceinline__ void count_run(
    const Placed& atom, Vector shift, const CellList& inner, int begin, int end, const Histogram& histogram) {
    const Vector from = atom.wrapped - shift;
    const float x = from.x, y = from.y, z = from.z;
    for (int j = begin; j < end; ++j) {
        const float4 other = __ldg(inner.coarse + j);
        const float dx = x - other.x, dy = y - other.y, dz = z - other.z;
        const float squared = fmaf(dx, dx, fmaf(dy, dy, fmaf(dz, dz, 1e-30f)));  // never 0, for rsqrtf
        if (squared >= histogram.farthest_squared || __float_as_int(other.w) == atom.tag) continue;
        const float along = squared * rsqrtf(squared) * histogram.bins_per_angstrom;
        int bin = (int)along;
        if (fabsf(along - rintf(along)) < histogram.doubtful_bins) {
            const Vector step = (atom.wrapped - inner.placed[inner.order[j]].wrapped) - shift;
            bin = (int)(sqrt(dot(step, step)) * histogram.bins / histogram.r_max);
        }
        if (bin < histogram.bins) atomicAdd(histogram.counts + bin, (Count)(1 + ONE_GROUP));
    }
}

// Which image of the box a cell number lies in. The reach is never more than one box.
__device__ int image_of(int cell, int cells) { return (cell >= cells) - (cell < 0); }

// With one group, an atom meets only what follows it: later layers, later rows, and the rest of its own row.
__device__ __forceinline__ void count_neighbours(
    const Placed& atom, int place, int frame, const Box& box, int3 cells, int3 reach, const CellList& inner,
    const Histogram& histogram) {
    const int x = atom.cell % cells.x, y = atom.cell / cells.x % cells.y, z = atom.cell / cells.x / cells.y % cells.z;
    for (int dz = ONE_GROUP ? 0 : -reach.z; dz <= reach.z; ++dz) {
        for (int dy = ONE_GROUP && dz == 0 ? 0 : -reach.y; dy <= reach.y; ++dy) {
            const int image_y = image_of(y + dy, cells.y), image_z = image_of(z + dz, cells.z);
            const int layer = frame * cells.z + z + dz - image_z * cells.z;
            const int* row = inner.starts + (layer * cells.y + y + dy - image_y * cells.y) * cells.x;
            const bool own_row = ONE_GROUP && dz == 0 && dy == 0;
            const int low = own_row ? x : x - reach.x, high = x + reach.x;
            for (int image_x = image_of(low, cells.x); image_x <= image_of(high, cells.x); ++image_x) {
                const int begin = own_row && image_x == 0 ? place + 1 : row[max(low - image_x * cells.x, 0)];
                const int end = row[min(high - image_x * cells.x + 1, cells.x)];
                const Vector shift = box.cartesian({(double)image_x, (double)image_y, (double)image_z});
                count_run(atom, shift, inner, begin, end, histogram);
            }
        }
    }
}

extern "C" __global__ void count_pairs(
    const Box* boxes, const int* has_nan, long long outer_atoms, const int* outer_order, const Placed* outer_placed,
    const int* starts, const float4* coarse, const int* order, const Placed* placed,
    long long cells_x, long long cells_y, long long cells_z, long long reach_x, long long reach_y, long long reach_z,
    double r_max, long long bins, unsigned long long* counts, double* volume, unsigned long long* nan_frames) {
    const int frame_blocks = (outer_atoms + blockDim.x - 1) / blockDim.x;
    const int frame = blockIdx.x / frame_blocks, index = blockIdx.x % frame_blocks * blockDim.x + threadIdx.x;
    if (has_nan[frame]) {
        if (index == 0) atomicAdd(nan_frames, 1ull);
        return;
    }
    const Box& box = boxes[frame];
    if (index == 0) atomicAdd(volume, fabs(box.signed_volume()));

#if SHARED_COUNTS
    extern __shared__ Count block_counts[];
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) block_counts[bin] = 0;
    __syncthreads();
#else
    Count* block_counts = counts;
#endif
    if (index < outer_atoms) {
        const double error = COARSE_ERROR * box.extent(), scale = bins / r_max, farthest = r_max + error;
        const Histogram histogram = {
            block_counts, (int)bins, r_max, (float)scale, (float)(error * scale), (float)(farthest * farthest)};
        const int place = frame * outer_atoms + index;
        const Placed atom = outer_placed[outer_order[place]];
        const int3 cells = make_int3(cells_x, cells_y, cells_z), reach = make_int3(reach_x, reach_y, reach_z);
        count_neighbours(atom, place, frame, box, cells, reach, {starts, coarse, order, placed}, histogram);
    }
#if SHARED_COUNTS
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
        if (block_counts[bin]) atomicAdd(counts + bin, (unsigned long long)block_counts[bin]);
    }
#endif
}
