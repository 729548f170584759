// A thread takes a donor and an acceptor that are near, and writes their event (results/occupancy.cu) if the angle fits.

#include "toolkit/frames.cuh"

extern "C" __global__ void mark_bonds(
    FRAMES_PARAMETERS, const int* pair_frames, const int* firsts, const int* seconds, i64 pairs, const int* donors,
    const int* hydrogens, const int* acceptors, i64 is_at_donor, double limit, i64* events) {
    const i64 pair = thread_number();
    if (pair >= pairs) return;
    const Frames frames = {FRAMES_ARGUMENTS};
    const int frame = pair_frames[pair], donor = donors[firsts[pair]], hydrogen = hydrogens[firsts[pair]];
    const int acceptor = acceptors[seconds[pair]];
    const Lattice lattice = frames.lattice(frame);
    const Vector vertex = frames.position(frame, is_at_donor ? donor : hydrogen);
    const double angle = degrees_between(
        lattice.shortest(frames.position(frame, is_at_donor ? hydrogen : donor) - vertex),
        lattice.shortest(frames.position(frame, acceptor) - vertex));
    const bool is_bond = acceptor != hydrogen && (is_at_donor ? angle <= limit : angle > limit);
    events[pair] = is_bond ? (hydrogen * stored_atoms + acceptor) * frame_count + frame : -1;
}
