// Marks the frames in which some pair of atoms that belong together lies across the periodic boundary.
//
// A thread takes one pair of one frame. Threads that find a split all write the same 1, so they need no atomics.
// A frame without a box has an inverse of zeros, and a NaN compares as false, so neither is marked.

#ifndef REAL
#define REAL float
#endif

extern "C" __global__ void mark_splits(
    const REAL* __restrict__ positions, long long frames, long long stored_atoms,
    const int* __restrict__ pairs, long long pair_count, const float* __restrict__ inverse_boxes, int* split) {
    const long long thread = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const long long frame = thread / pair_count, pair = thread % pair_count;
    if (frame >= frames) return;
    const REAL* first = positions + (frame * stored_atoms + pairs[2 * pair]) * 3;
    const REAL* second = positions + (frame * stored_atoms + pairs[2 * pair + 1]) * 3;
    const float x = second[0] - first[0], y = second[1] - first[1], z = second[2] - first[2];
    const float* inverse = inverse_boxes + frame * 9;
#pragma unroll
    for (int vector = 0; vector < 3; ++vector) {
        const float fraction = fabsf(x * inverse[vector] + y * inverse[3 + vector] + z * inverse[6 + vector]);
        if (fraction > 0.5f && isfinite(fraction)) split[frame] = 1;
    }
}
