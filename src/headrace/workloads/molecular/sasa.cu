// Shrake and Rupley's exposed points of each atom. sasa.py explains caps and patches.
//
// A warp takes one atom of one frame. Its lanes gather the neighbours from the cell list and turn each into a
// cap. Then lane p stands for patch p, and drops it if one cap covers it whole, as happens to most. For each patch
// that is left, lane i stands for its point i, and meets only the caps that reach the patch.
//
// A point is tested in float32 without fused operations, as on the CPU, so both count the same points.

#include "toolkit/cells.cuh"

constexpr int WARPS = 4;
constexpr int MOST_CAPS = 160;  // more neighbours than this are taken in turns
constexpr float NEVER = 2, MARGIN = 1e-5f;

struct Caps {
    int places[MOST_CAPS];
    float4 planes[MOST_CAPS];  // the direction, and the cosine beyond which a point is buried
    float covers[MOST_CAPS], reaches[MOST_CAPS];  // the cosines beyond which a patch's axis is covered, or reached
};

struct Sphere {
    const float4* points;  // 32 for each patch
    const float4* axes;  // with the mask of the patch's real points
    float cosine, sine;  // of the widest patch's radius
};

__device__ __forceinline__ float along(float4 point, float4 plane) {
    return __fadd_rn(__fadd_rn(__fmul_rn(point.x, plane.x), __fmul_rn(point.y, plane.y)), __fmul_rn(point.z, plane.z));
}

__device__ void make_cap(Caps& caps, int k, Vector step, double own_radius, double radius, const Sphere& sphere) {
    const double length = sqrt(dot(step, step));
    double cosine = radius > own_radius ? -NEVER : NEVER;
    if (length > 0) {
        cosine = (own_radius * own_radius + length * length - radius * radius) / (2 * own_radius * length);
        step = (1 / length) * step;
    }
    caps.planes[k] = make_float4(step.x, step.y, step.z, cosine);
    const float c = fmax(cosine, -1.0), s = sqrtf(fmaxf(1 - c * c, 0));
    caps.covers[k] = c < sphere.cosine ? c * sphere.cosine + s * sphere.sine + MARGIN : NEVER;
    caps.reaches[k] = c >= 1 ? NEVER : c <= -sphere.cosine ? -NEVER : c * sphere.cosine - s * sphere.sine - MARGIN;
}

// `open` has a bit for each point of this lane's patch that is still exposed.
__device__ unsigned bury(const Caps& caps, int count, const Sphere& sphere, int first_patch, float4 axis, unsigned open) {
    const int lane = threadIdx.x % 32;
    bool covered = false;
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
        const float4 plane = caps.planes[k];
        covered |= axis.x * plane.x + axis.y * plane.y + axis.z * plane.z > caps.covers[k];
    }
    if (covered) open = 0;
    for (unsigned patches = __ballot_sync(WHOLE_WARP, open != 0); patches; patches &= patches - 1) {
        const int patch = __ffs(patches) - 1;
        const float4 point = sphere.points[(first_patch + patch) * 32 + lane], centre = sphere.axes[first_patch + patch];
        unsigned left = __shfl_sync(WHOLE_WARP, open, patch);
        for (int base = 0; base < count && left; base += 32) {
            const int own = min(base + lane, count - 1);
            const bool reaches = base + lane < count && along(centre, caps.planes[own]) > caps.reaches[own];
            bool buried = false;
            for (unsigned near = __ballot_sync(WHOLE_WARP, reaches); near; near &= near - 1) {
                const float4 plane = caps.planes[base + __ffs(near) - 1];
                buried |= along(point, plane) > plane.w;
            }
            left &= ~__ballot_sync(WHOLE_WARP, buried);
        }
        if (lane == patch) open = left;
    }
    return open;
}

// `radii` include the probe, and `cutoff` is twice the largest.
extern "C" __global__ void __launch_bounds__(32 * WARPS) count_exposed(
    FRAMES_PARAMETERS, CELLS_PARAMETERS, const int* atoms, const double* radii, i64 count, const float4* points,
    const float4* axes, i64 patches, double patch_cosine, double patch_sine, int* exposed) {
    __shared__ Caps of_warps[WARPS];
    Caps& caps = of_warps[threadIdx.x / 32];
    const i64 warp = thread_number() / 32, frame = warp / count;
    if (frame >= frame_count) return;
    const int lane = threadIdx.x % 32, own = warp - frame * count;
    const Frames frames = {FRAMES_ARGUMENTS};
    const Cells cells = {CELLS_ARGUMENTS};
    const Sphere sphere = {points, axes, (float)patch_cosine, (float)patch_sine};
    const Vector centre = frames.position(frame, atoms[own]);
    const Spot spot = find_spot(centre, frames.lattice(frame), cutoff, cells.buckets);
    const CoarseTest coarse(spot, frames.lattice(frame), radii[own] + cutoff / 2);

    int total = 0;
    for (int first_patch = 0; spot.is_finite && first_patch < patches; first_patch += 32) {
        const float4 axis = first_patch + lane < patches ? axes[first_patch + lane] : make_float4(0, 0, 0, 0);
        unsigned open = __float_as_uint(axis.w);
        int waiting = 0;
        const auto take_turn = [&] {
            __syncwarp();
            const Lattice lattice = frames.lattice(frame);
            for (int k = lane; k < waiting; k += 32) {
                const Vector step = lattice.rounded(frames.position(frame, atoms[caps.places[k]]) - centre);
                make_cap(caps, k, step, radii[own], radii[caps.places[k]], sphere);
            }
            __syncwarp();
            open = bury(caps, waiting, sphere, first_patch, axis, open);
            __syncwarp();
            waiting = 0;
        };
        cells.for_each_run(frame, spot.bucket, [&](int from, int to) {
            for (int base = from; base < to; base += 32) {
                const float4 candidate = __ldg(cells.listed + min(base + lane, to - 1));
                const int place = __float_as_int(candidate.w);
                const bool is_near = base + lane < to && place != own && coarse.squared_distance(candidate) <= coarse.surely_far;
                const unsigned near = __ballot_sync(WHOLE_WARP, is_near);
                if (is_near) caps.places[waiting + __popc(near & ((1u << lane) - 1))] = place;
                waiting += __popc(near);
                if (waiting > MOST_CAPS - 32) take_turn();
            }
        });
        take_turn();
        total += __popc(open);
    }
    for (int gap = 16; gap > 0; gap /= 2) total += __shfl_xor_sync(WHOLE_WARP, total, gap);
    if (lane == 0) exposed[warp] = total;
}

// A thread adds up one residue of one frame, in the order of its atoms.
extern "C" __global__ void add_areas(
    const int* exposed, i64 frames, i64 atoms, const double* point_areas, const i64* starts, i64 residues, double* areas) {
    const i64 thread = thread_number(), frame = thread / residues, residue = thread % residues;
    if (frame >= frames) return;
    const i64 end = residue + 1 < residues ? starts[residue + 1] : atoms;
    double area = 0;
    for (i64 atom = starts[residue]; atom < end; ++atom) area += exposed[frame * atoms + atom] * point_areas[atom];
    areas[thread] = area;
}

// A warp adds up the residues of one frame.
extern "C" __global__ void add_residues(const double* areas, i64 frames, i64 residues, const bool* finite, double* totals) {
    const i64 frame = thread_number() / 32;
    if (frame >= frames) return;
    double total = 0;
    for (i64 residue = threadIdx.x % 32; residue < residues; residue += 32) total += areas[frame * residues + residue];
    for (int gap = 16; gap > 0; gap /= 2) total += __shfl_xor_sync(WHOLE_WARP, total, gap);
    if (threadIdx.x % 32 == 0) totals[frame] = finite[frame] ? total : nan("");
}

// A block takes one residue through the finite frames: their number, its mean, and its squared distances from that.
extern "C" __global__ void residue_moments(
    const double* areas, i64 frames, i64 residues, const bool* finite, i64* count, double* means, double* squares) {
    double used = 0, sum = 0, square_sum = 0;
    for (i64 frame = threadIdx.x; frame < frames; frame += blockDim.x) {
        if (finite[frame]) used += 1, sum += areas[frame * residues + blockIdx.x];
    }
    used = sum_over_block(used);
    const double mean = sum_over_block(sum) / fmax(used, 1.0);
    for (i64 frame = threadIdx.x; frame < frames; frame += blockDim.x) {
        const double gap = areas[frame * residues + blockIdx.x] - mean;
        if (finite[frame]) square_sum += gap * gap;
    }
    square_sum = sum_over_block(square_sum);
    if (threadIdx.x == 0) means[blockIdx.x] = mean, squares[blockIdx.x] = square_sum;
    if (thread_number() == 0) *count = used;
}
