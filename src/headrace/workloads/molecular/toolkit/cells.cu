// Listing atoms by cell, and finding the pairs within a cutoff. A thread takes one atom of one frame.

#include "cells.cuh"

#ifndef FILLS
#define FILLS 0
#endif

// It runs twice: to count, and after a running sum of the counts, to fill in. `starts` then comes in holding the
// end of each bucket, and each atom takes the last free place of its own.
extern "C" __global__ void list_atoms(FRAMES_PARAMETERS, CELLS_PARAMETERS, const int* atoms, i64 count) {
    const i64 thread = thread_number(), frame = thread / count;
    if (frame >= frame_count) return;
    const Frames frames = {FRAMES_ARGUMENTS};
    const Cells cells = {CELLS_ARGUMENTS};
    const int place = thread - frame * count;
    const Spot spot = find_spot(frames.position(frame, atoms[place]), frames.lattice(frame), cutoff, cells.buckets);
    if (!spot.is_finite) return;
    int* start = starts + cells.row_of(frame, spot.bucket.y, spot.bucket.z) + spot.bucket.x;
#if FILLS
    listed[atomicSub(start, 1) - 1] = make_float4(spot.coarse.x, spot.coarse.y, spot.coarse.z, __int_as_float(place));
#else
    atomicAdd(start, 1);
#endif
}

constexpr int BLOCK_THREADS = 128, STAGED_PAIRS = 3072;

struct PairLists {
    int *frames, *firsts, *seconds;
    i64 room;

    __device__ void put(unsigned long long place, int frame, int first, int second) const {
        if (place < room) frames[place] = frame, firsts[place] = first, seconds[place] = second;
    }
};

// It is rarely called, and its float64 would take registers from the loop around it.
__device__ __noinline__ bool is_closer(Frames frames, i64 frame, int atom, int other, double cutoff) {
    const Vector step = frames.lattice(frame).rounded(frames.position(frame, other) - frames.position(frame, atom));
    return sqrt(dot(step, step)) < cutoff;
}

// Within one group, threads take the atoms in the list's order, so a warp reads the same buckets, and each atom
// meets only those after it. A block gathers its pairs in shared memory and appends them all at once. `total`
// counts on when the lists are full, so that the host can ask again with enough room.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) find_pairs(
    FRAMES_PARAMETERS, CELLS_PARAMETERS, const int* a, i64 count_a, const int* b, i64 one_group, const int* ranks,
    i64 apart, i64 room, unsigned long long* total, int* pair_frames, int* firsts, int* seconds) {
    __shared__ int3 staged[STAGED_PAIRS];
    __shared__ unsigned staged_count;
    __shared__ unsigned long long block_place;
    if (threadIdx.x == 0) staged_count = 0;
    __syncthreads();

    const Frames frames = {FRAMES_ARGUMENTS};
    const Cells cells = {CELLS_ARGUMENTS};
    const PairLists lists = {pair_frames, firsts, seconds, room};
    const i64 frame = thread_number() / count_a;
    int first = thread_number() - frame * count_a, least_entry = 0;
    bool has_atom = frame < frame_count;
    if (has_atom && one_group) {
        least_entry = starts[cells.row_of(frame, 0, 0)] + first + 1;
        has_atom = least_entry <= starts[cells.row_of(frame + 1, 0, 0)];
        first = has_atom ? __float_as_int(listed[least_entry - 1].w) : 0;
    }
    if (has_atom) {
        const int atom = a[first];
        const Lattice lattice = frames.lattice(frame);
        const Spot spot = find_spot(frames.position(frame, atom), lattice, cutoff, cells.buckets);
        const CoarseTest coarse(spot, lattice, cutoff);
        const int rank = ranks && spot.is_finite ? ranks[atom] : atom, least_gap = apart;
        const auto visit = [&](int from, int to) {
            for (int entry = max(from, least_entry); entry < to; ++entry) {
                const float4 candidate = __ldg(cells.listed + entry);
                const float squared = coarse.squared_distance(candidate);
                if (!(squared <= coarse.surely_far)) continue;
                const int second = __float_as_int(candidate.w), other = b[second];
                if (other == atom || abs((ranks ? ranks[other] : other) - rank) < least_gap) continue;
                if (squared >= coarse.surely_near && !is_closer(frames, frame, atom, other, cutoff)) continue;
                const bool swaps = one_group && second < first;
                const int3 pair = make_int3(frame, swaps ? second : first, swaps ? first : second);
                const unsigned slot = atomicAdd(&staged_count, 1);
                if (slot < STAGED_PAIRS) staged[slot] = pair;
                else lists.put(atomicAdd(total, 1ull), pair.x, pair.y, pair.z);
            }
        };
        if (spot.is_finite) cells.for_each_run(frame, spot.bucket, visit);
    }

    __syncthreads();
    const int count = min(staged_count, (unsigned)STAGED_PAIRS);
    if (threadIdx.x == 0) block_place = atomicAdd(total, (unsigned long long)count);
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += BLOCK_THREADS) lists.put(block_place + i, staged[i].x, staged[i].y, staged[i].z);
}
