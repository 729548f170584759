// For each selected atom, the sums over frames of its step d from the reference after superposition, and of |d|^2.
//
// A thread takes one atom through THREAD_FRAMES frames, then adds its four sums to the totals. Neighbouring
// threads take neighbouring atoms, so their reads coalesce and they share each frame's pose. Each position
// is read once.

#ifndef REAL
#define REAL float
#endif
#ifndef THREAD_FRAMES
#define THREAD_FRAMES 64
#endif

extern "C" __global__ void sum_steps(
    const REAL* __restrict__ positions, long long frames, long long stored_atoms,
    const int* __restrict__ atoms, long long selected, const double* __restrict__ places,
    const double* __restrict__ centres, const double* __restrict__ rotations, const double* __restrict__ rmsd,
    double* __restrict__ steps) {
    const long long thread = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const long long row = thread % selected, begin = thread / selected * THREAD_FRAMES;
    if (begin >= frames) return;
    const long long atom = atoms[row], end = min(frames, begin + THREAD_FRAMES);
    const double place[3] = {places[3 * row], places[3 * row + 1], places[3 * row + 2]};

    double sums[4] = {};
#pragma unroll 4
    for (long long frame = begin; frame < end; ++frame) {
        const REAL* position = positions + (frame * stored_atoms + atom) * 3;
        const double *centre = centres + frame * 3, *rotation = rotations + frame * 9;
        const double x = position[0] - centre[0], y = position[1] - centre[1], z = position[2] - centre[2];
        const bool has_pose = !isnan(rmsd[frame]);
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const double moved = x * rotation[axis] + y * rotation[3 + axis] + z * rotation[6 + axis];
            const double step = has_pose ? moved - place[axis] : 0;
            sums[axis] += step;
            sums[3] += step * step;
        }
    }
#pragma unroll
    for (int term = 0; term < 4; ++term) atomicAdd(steps + 4 * row + term, sums[term]);
}
