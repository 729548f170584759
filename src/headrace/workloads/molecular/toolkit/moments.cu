// Weighted sums over each frame's selected atoms, in float64.
//
// A warp takes one segment of one frame: up to SEGMENT_ATOMS selected atoms, its lanes striding through them.
// So a few frames of a million atoms fill the GPU as well as many frames of a hundred, and the order of the
// additions depends on the selection alone. Each position is read once; the table stays in cache.

#ifndef REAL
#define REAL float
#endif
#ifndef COLUMNS
#define COLUMNS 4
#endif
#ifndef SEGMENT_ATOMS
#define SEGMENT_ATOMS 2048
#endif

#include "moments.cuh"

// The alignment lets a row of four load in two instructions.
struct alignas(COLUMNS % 2 ? 8 : 16) TableRow {
    double columns[COLUMNS];
};

extern "C" __global__ void sum_moments(
    const REAL* __restrict__ positions, long long frames, long long stored_atoms,
    const int* __restrict__ atoms, long long selected, const TableRow* __restrict__ table, long long pivot,
    long long segments, double* __restrict__ partials) {
    constexpr int TERMS = Moments<COLUMNS>::TERMS;
    const long long warp = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
    if (warp >= frames * segments) return;
    const int lane = threadIdx.x % 32;
    const REAL* frame = positions + warp / segments * stored_atoms * 3;
    const int begin = warp % segments * SEGMENT_ATOMS;
    const int end = min(selected, (long long)begin + SEGMENT_ATOMS);
    const double origin[3] = {frame[3 * pivot], frame[3 * pivot + 1], frame[3 * pivot + 2]};

    Moments<COLUMNS> sums = {};
#pragma unroll 4
    for (int i = begin + lane; i < end; i += 32) {
        const REAL* position = frame + 3ll * atoms[i];
        const TableRow row = table[i];
        double square = 0;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            const double x = position[axis] - origin[axis];
            square += x * x;
#pragma unroll
            for (int column = 0; column < COLUMNS; ++column) sums.first(axis, column) += x * row.columns[column];
        }
        sums.second() += square * row.columns[0];
    }

#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
        double sum = sums.terms[term];
#pragma unroll
        for (int gap = 16; gap > 0; gap /= 2) sum += __shfl_down_sync(0xffffffff, sum, gap);
        if (lane == 0) partials[warp * TERMS + term] = sum;
    }
}
