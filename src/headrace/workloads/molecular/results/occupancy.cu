// Counting events. An event is a pair's key times the number of frames, plus its frame, or -1 for none.
// A thread takes one entry of a sorted list, and acts if that begins a run of equal ones.

typedef long long i64;
typedef unsigned long long u64;

__device__ i64 thread_number() { return blockIdx.x * (i64)blockDim.x + threadIdx.x; }

// Counts the distinct events of each finite frame, and appends their keys.
extern "C" __global__ void count_events(
    const i64* events, i64 size, i64 frames, const bool* finite, u64* counts, i64* keys, u64* key_count) {
    const i64 i = thread_number();
    if (i >= size || events[i] < 0 || (i > 0 && events[i - 1] == events[i])) return;
    const i64 key = events[i] / frames, frame = events[i] - key * frames;
    if (!finite[frame]) return;
    atomicAdd(counts + frame, 1ull);
    keys[atomicAdd(key_count, 1ull)] = key;
}

// Appends each distinct key with the length of its run, in no order.
extern "C" __global__ void tally_keys(const i64* keys, i64 size, i64* distinct, i64* lengths, u64* total) {
    const i64 i = thread_number();
    if (i >= size || (i > 0 && keys[i - 1] == keys[i])) return;
    i64 last = i, beyond = size;
    while (beyond - last > 1) {
        const i64 middle = (last + beyond) / 2;
        if (keys[middle] == keys[i]) last = middle;
        else beyond = middle;
    }
    const u64 place = atomicAdd(total, 1ull);
    distinct[place] = keys[i], lengths[place] = beyond - i;
}

extern "C" __global__ void start_counts(const bool* finite, i64 frames, i64 no_count, i64* counts) {
    if (thread_number() < frames) counts[thread_number()] = finite[thread_number()] ? 0 : no_count;
}
