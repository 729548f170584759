// Listing atoms by cell, and finding the pairs within a cutoff. A thread takes one atom of one frame.
//
// Both kernels run twice: once to count, and after a running sum of the counts, to fill in. So nothing is
// allocated on a guess, and the pairs come in the order of their frames and first atoms.

#include "cells.cuh"

#ifndef FILLS
#define FILLS 0
#endif

// When filling, `starts` comes in holding the end of each bucket, and each atom takes the last free place of its own.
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

// `ends` has an entry for each thread: its count of pairs, and when filling, where they end.
extern "C" __global__ void find_pairs(
    FRAMES_PARAMETERS, CELLS_PARAMETERS, const int* a, i64 count_a, const int* b, i64 one_group, const int* ranks,
    i64 apart, i64* ends, int* pair_frames, int* firsts, int* seconds) {
    const i64 thread = thread_number(), frame = thread / count_a;
    if (frame >= frame_count) return;
    const i64 begin = FILLS && thread ? ends[thread - 1] : 0;
    if (FILLS && ends[thread] == begin) return;
    const Frames frames = {FRAMES_ARGUMENTS};
    const Cells cells = {CELLS_ARGUMENTS};
    const int first = thread - frame * count_a, atom = a[first];
    const Lattice lattice = frames.lattice(frame);
    const Vector centre = frames.position(frame, atom);
    const Spot spot = find_spot(centre, lattice, cutoff, cells.buckets);
    i64 next = begin;
    if (spot.is_finite) {
        const CoarseTest coarse(spot, lattice, cutoff);
        const int rank = ranks ? ranks[atom] : atom;
        cells.for_each_run(frame, spot.bucket, [&](int from, int to) {
            for (int entry = from; entry < to; ++entry) {
                const float4 candidate = __ldg(cells.listed + entry);
                const int second = __float_as_int(candidate.w);
                if ((one_group && second <= first) || !coarse.passes(candidate)) continue;
                const int other = b[second];
                if (other == atom || abs((ranks ? ranks[other] : other) - rank) < apart) continue;
                const Vector step = lattice.rounded(frames.position(frame, other) - centre);
                if (!(sqrt(dot(step, step)) < cutoff)) continue;
                if (FILLS && next < ends[thread]) pair_frames[next] = frame, firsts[next] = first, seconds[next] = second;
                ++next;
            }
        });
    }
    if (!FILLS) ends[thread] = next;
}
