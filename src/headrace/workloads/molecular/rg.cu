// From each frame's moments to its radius of gyration. A thread takes a frame, and reads 32 bytes for every
// 2,048 atoms.

#include "toolkit/moments.cuh"

extern "C" __global__ void gyration(
    const double* partials, long long frames, long long segments, double angstroms,
    double* rg, unsigned long long* nan_frames) {
    const long long frame = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (frame >= frames) return;
    Moments<1> sums = add_segments<1>(partials, frame, segments);
    double mean_square = sums.second();
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) mean_square -= sums.first(axis, 0) * sums.first(axis, 0);
    rg[frame] = root_or_nan(mean_square, nan_frames) * angstroms;
}
