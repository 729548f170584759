// Measurements within frames, in float64. cpu/frames.py has the same for the host.

#include "frames.cuh"

#ifndef MEASURE  // 1 steps, 2 distances, 3 angles, 4 dihedrals
#define MEASURE 2
#endif

// A thread takes one tuple of atoms in one frame: that of `chosen_frames`, or without those every frame in turn.
extern "C" __global__ void measure(
    FRAMES_PARAMETERS, const int* chosen_frames, const int* a, const int* b, const int* c, const int* d, i64 tuples,
    i64 total, double* out) {
    const i64 thread = thread_number();
    if (thread >= total) return;
    const Frames frames = {FRAMES_ARGUMENTS};
    const i64 tuple = thread % tuples, frame = chosen_frames ? chosen_frames[tuple] : thread / tuples;
    const Lattice lattice = frames.lattice(frame);
    const auto step = [&](const int* from, const int* to) {
        return lattice.shortest(frames.position(frame, to[tuple]) - frames.position(frame, from[tuple]));
    };
#if MEASURE == 1
    ((Vector*)out)[thread] = step(a, b);
#elif MEASURE == 2
    const Vector ab = step(a, b);
    out[thread] = sqrt(dot(ab, ab));
#elif MEASURE == 3
    out[thread] = degrees_between(step(b, a), step(b, c));
#else
    const Vector ab = step(a, b), bc = step(b, c), far_normal = cross(bc, step(c, d));
    out[thread] = DEGREES * atan2(sqrt(dot(bc, bc)) * dot(ab, far_normal), dot(cross(ab, bc), far_normal));
#endif
}

// A block takes a frame. Without weights, all are 1.
extern "C" __global__ void find_centres(FRAMES_PARAMETERS, const int* atoms, const double* weights, i64 count, Vector* out) {
    const Frames frames = {FRAMES_ARGUMENTS};
    Vector sum = {};
    double total = 0;
    for (i64 i = threadIdx.x; i < count; i += blockDim.x) {
        const double weight = weights ? weights[i] : 1;
        sum = sum + weight * frames.position(blockIdx.x, atoms[i]), total += weight;
    }
    sum = {sum_over_block(sum.x), sum_over_block(sum.y), sum_over_block(sum.z)};
    total = sum_over_block(total);
    if (threadIdx.x == 0) out[blockIdx.x] = {sum.x / total, sum.y / total, sum.z / total};
}

// A block tries every pair of a frame whose least distance is still infinite.
extern "C" __global__ void least_distances(
    FRAMES_PARAMETERS, const int* a, i64 count_a, const int* b, i64 count_b, double* least) {
    if (!isinf(least[blockIdx.x])) return;
    const Frames frames = {FRAMES_ARGUMENTS};
    const Lattice lattice = frames.lattice(blockIdx.x);
    double best = 1e300;
    for (i64 pair = threadIdx.x; pair < count_a * count_b; pair += blockDim.x) {
        const Vector from = frames.position(blockIdx.x, a[pair / count_b]);
        const Vector step = lattice.shortest(frames.position(blockIdx.x, b[pair % count_b]) - from, best);
        best = fmin(best, dot(step, step));
    }
    best = over_block(best, [](double a, double b) { return fmin(a, b); });
    if (threadIdx.x == 0) least[blockIdx.x] = sqrt(best);
}

// A thread takes one atom of one frame. The centres are in the stored unit.
extern "C" __global__ void move_atoms(
    FRAMES_PARAMETERS, const int* atoms, i64 count, const Vector* centres, const Box* rotations, Vector* out) {
    const i64 thread = thread_number(), frame = thread / count;
    if (frame >= frame_count) return;
    const Frames frames = {FRAMES_ARGUMENTS};
    out[thread] = rotations[frame].cartesian(frames.position(frame, atoms[thread % count]) - angstroms * centres[frame]);
}
