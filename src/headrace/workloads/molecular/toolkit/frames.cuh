// The frames of a batch as kernels see them. `Frames.arguments` gives the five arguments that make one.

#ifndef REAL
#define REAL float
#endif

#include "geometry.cuh"

typedef long long i64;

constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr double DEGREES = 57.29577951308232;
constexpr double FARTHEST_WIDTHS = 4000;  // only a position that has lost all its digits is this far off

// A box with its reciprocal vectors, each of which is 1 / width long. Without a box all are zero.
struct Lattice {
    Box box, reciprocal;

    __device__ explicit Lattice(const Box& box) : box(box) {
        const double volume = box.signed_volume(), scale = volume == 0 ? 0 : 1 / volume;
        reciprocal = {scale * cross(box.b, box.c), scale * cross(box.c, box.a), scale * cross(box.a, box.b)};
    }
    __device__ bool is_periodic() const { return dot(reciprocal.a, reciprocal.a) > 0; }
    __device__ Vector fractional(Vector p) const {
        return {dot(p, reciprocal.a), dot(p, reciprocal.b), dot(p, reciprocal.c)};
    }
    __device__ Vector inverse_widths() const {
        const Box& r = reciprocal;
        return {sqrt(dot(r.a, r.a)), sqrt(dot(r.b, r.b)), sqrt(dot(r.c, r.c))};
    }

    // The step less whole box vectors. This is its shortest image, if that is under half the narrowest width.
    __device__ Vector rounded(Vector step) const {
        const Vector f = fractional(step);
        return step - box.cartesian({rint(f.x), rint(f.y), rint(f.z)});
    }

    // The shortest image at any length, if one is under `bound`. An image of length L is within L / width of
    // zero in each fractional coordinate, which leaves only a few to try.
    __device__ Vector shortest(Vector step, double bound_squared = 1e300) const {
        const Vector start = rounded(step);
        const Box& r = reciprocal;
        const double reach_squared = fmin(dot(start, start), bound_squared);
        const double widths_squared = reach_squared * fmax(dot(r.a, r.a), fmax(dot(r.b, r.b), dot(r.c, r.c)));
        if (!(widths_squared > 0.25 && widths_squared < FARTHEST_WIDTHS * FARTHEST_WIDTHS)) return start;
        const Vector f = fractional(start), reach = sqrt(reach_squared) * inverse_widths();
        Vector best = start;
        for (double i = ceil(f.x - reach.x); i <= f.x + reach.x; ++i) {
            for (double j = ceil(f.y - reach.y); j <= f.y + reach.y; ++j) {
                for (double k = ceil(f.z - reach.z); k <= f.z + reach.z; ++k) {
                    const Vector image = start - box.cartesian({i, j, k});
                    if (dot(image, image) < dot(best, best)) best = image;
                }
            }
        }
        return best;
    }
};

struct Frames {
    const REAL* positions;
    i64 count, stored_atoms;
    double angstroms;
    const Box* boxes;

    // In Å. An index that is out of range gives NaN.
    __device__ Vector position(i64 frame, int atom) const {
        if (atom < 0 || atom >= stored_atoms || frame < 0 || frame >= count) return {nan(""), nan(""), nan("")};
        const REAL* stored = positions + (frame * stored_atoms + atom) * 3;
        return angstroms * Vector{stored[0], stored[1], stored[2]};
    }
    __device__ Lattice lattice(i64 frame) const { return Lattice(boxes[max(0ll, min(frame, count - 1))]); }
};

#define FRAMES_PARAMETERS const REAL *positions, i64 frame_count, i64 stored_atoms, double angstroms, const Box *boxes
#define FRAMES_ARGUMENTS positions, frame_count, stored_atoms, angstroms, boxes

__device__ i64 thread_number() { return blockIdx.x * (i64)blockDim.x + threadIdx.x; }

__device__ double degrees_between(Vector a, Vector b) {
    const Vector normal = cross(a, b);
    return DEGREES * atan2(sqrt(dot(normal, normal)), dot(a, b));
}

// Every thread gets the result. The order is fixed, so a frame gives the same bits in any batch.
template <class Combine>
__device__ double over_block(double value, Combine combine) {
    __shared__ double of_warps[32];
    for (int gap = 16; gap > 0; gap /= 2) value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, gap));
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warps[warp]);
    return value;
}

__device__ double sum_over_block(double value) {
    return over_block(value, [](double a, double b) { return a + b; });
}
