// The events (results/occupancy.cu) of residues in contact, and the fraction of native contacts.

#include "toolkit/frames.cuh"

// A thread takes a pair of atoms that are near.
extern "C" __global__ void mark_contacts(
    const int* pair_frames, const int* firsts, const int* seconds, i64 pairs, i64 frames, const int* a, const int* b,
    const int* residues, const bool* in_both, i64 residue_count, i64* events) {
    const i64 pair = thread_number();
    if (pair >= pairs) return;
    const i64 first = residues[a[firsts[pair]]], second = residues[b[seconds[pair]]];
    const bool swaps = first > second && in_both[first] && in_both[second];
    events[pair] = (swaps ? second * residue_count + first : first * residue_count + second) * frames + pair_frames[pair];
}

// A block takes a frame.
extern "C" __global__ void native_fraction(
    FRAMES_PARAMETERS, const bool* finite, const int* a, const int* b, const double* lengths, i64 pairs,
    double steepness, double stretch, double* q) {
    const Frames frames = {FRAMES_ARGUMENTS};
    const Lattice lattice = frames.lattice(blockIdx.x);
    double sum = 0;
    for (i64 pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        const Vector step = lattice.shortest(frames.position(blockIdx.x, b[pair]) - frames.position(blockIdx.x, a[pair]));
        sum += 1 / (1 + exp(steepness * (sqrt(dot(step, step)) - stretch * lengths[pair])));
    }
    sum = sum_over_block(sum);
    if (threadIdx.x == 0) q[blockIdx.x] = finite[blockIdx.x] && pairs ? sum / pairs : nan("");
}
