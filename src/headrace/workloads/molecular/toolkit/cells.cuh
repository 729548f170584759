// A cell list in any periodic box, or in none. cells.py explains the grid.
//
// Each listed atom is a float4: its fractional coordinates (without a box, its position) and its place in its
// group. Those float32 values settle only the pairs that are clearly near or far, so answers are those of float64.

#include "frames.cuh"

constexpr float COARSE_ERROR = 1e-6f;  // bounds float32's error, as a share of the numbers' size

struct Spot {
    float3 coarse;
    int3 bucket;
    bool is_finite;
};

__device__ int bucket_along(double coordinate, double inverse_width, double cutoff, int buckets) {
    const double side = cutoff * (1 + 1e-9);
    const double folds = fmax(floor(1 / (inverse_width * side * buckets)), 1.0);
    const double cell = floor(inverse_width > 0 ? coordinate * buckets * folds : coordinate / side);
    return (int)fmin(fmax(cell - buckets * floor((cell + 0.5) / buckets), 0.0), buckets - 1.0);
}

__device__ Spot find_spot(Vector position, const Lattice& lattice, double cutoff, int3 buckets) {
    Vector p = position;
    if (lattice.is_periodic()) {
        p = lattice.fractional(position);
        p = p - Vector{floor(p.x), floor(p.y), floor(p.z)};
    }
    const Vector inverse = lattice.inverse_widths();
    const int3 bucket = make_int3(
        bucket_along(p.x, inverse.x, cutoff, buckets.x), bucket_along(p.y, inverse.y, cutoff, buckets.y),
        bucket_along(p.z, inverse.z, cutoff, buckets.z));
    return {make_float3(p.x, p.y, p.z), bucket, (bool)isfinite(dot(position, position))};
}

// Tells whether a listed atom lies within some distance of one atom, where float32 can.
struct CoarseTest {
    float3 centre, a, b, c;
    float wraps, surely_near, surely_far;  // the last two are squared

    __device__ CoarseTest(const Spot& spot, const Lattice& lattice, double distance) : centre(spot.coarse) {
        wraps = lattice.is_periodic();
        const Box box = wraps ? lattice.box : Box{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};
        a = make_float3(box.a.x, box.a.y, box.a.z);
        b = make_float3(box.b.x, box.b.y, box.b.z);
        c = make_float3(box.c.x, box.c.y, box.c.z);
        const float size = box.extent() * (fabsf(centre.x) + fabsf(centre.y) + fabsf(centre.z) + 1) + distance;
        const float near = fmax(distance - COARSE_ERROR * size, 0.0), far = distance + COARSE_ERROR * size;
        surely_near = near * near, surely_far = far * far;
    }

    __device__ float squared_distance(float4 other) const {
        float u = other.x - centre.x, v = other.y - centre.y, w = other.z - centre.z;
        u -= wraps * rintf(u), v -= wraps * rintf(v), w -= wraps * rintf(w);
        const float x = u * a.x + v * b.x + w * c.x, y = u * a.y + v * b.y + w * c.y, z = u * a.z + v * b.z + w * c.z;
        return x * x + y * y + z * z;
    }
};

struct Cells {
    const int* starts;  // of each bucket, numbered through all the frames
    const float4* listed;
    int3 buckets;

    __device__ int row_of(i64 frame, int y, int z) const { return ((frame * buckets.z + z) * buckets.y + y) * buckets.x; }

    // Calls visit(begin, end) for the stretches of the list that hold a bucket and those around it, each once.
    template <class Visit>
    __device__ __forceinline__ void for_each_run(i64 frame, int3 bucket, Visit visit) const {
        const auto wrapped = [](int i, int count) { return i < 0 ? i + count : i >= count ? i - count : i; };
        const int low = wrapped(bucket.x - 1, buckets.x), high = low + min(buckets.x, 3);
#pragma unroll 1
        for (int dz = 0; dz < min(buckets.z, 3); ++dz) {
            const int z = wrapped(bucket.z - 1 + dz, buckets.z);
#pragma unroll 1
            for (int dy = 0; dy < min(buckets.y, 3); ++dy) {
                const int* row = starts + row_of(frame, wrapped(bucket.y - 1 + dy, buckets.y), z);
#pragma unroll 1
                for (int from = low, to = high; to > 0; from = 0, to -= buckets.x) visit(row[from], row[min(to, buckets.x)]);
            }
        }
    }
};

#define CELLS_PARAMETERS double cutoff, i64 buckets_x, i64 buckets_y, i64 buckets_z, int *starts, float4 *listed
#define CELLS_ARGUMENTS starts, listed, make_int3(buckets_x, buckets_y, buckets_z)
