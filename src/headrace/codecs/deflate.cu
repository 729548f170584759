// Decodes deflate streams, each by one thread block and without any scratch.
//
// A stream looks serial, since only a token tells where the next begins. But a decoder that starts at a wrong bit soon
// falls into step with the right one. So in each round every thread decodes a stretch of the bits from a guess, and then
// again from where its neighbour ended, until none changes. Sums of their sizes then say where each one's bytes go.
// Those are written a tile at a time: tokens are put into shared cells, and every byte follows its copies back.
//
// No read or write leaves a piece's words or its target, whatever the piece holds, and every loop ends.

#ifndef THREADS
#define THREADS 256
#define STRETCH_WORDS 13
#define TILE_BYTES 12288
#define LITERAL_TABLE_BITS 11
#endif

using byte = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;

constexpr int WARP = 32, CHECKSUM_BYTES = 4;
constexpr u32 ALL_LANES = 0xffffffff;

#include "deflate_codes.cuh"
#include "deflate_checksums.cuh"

constexpr int STRETCH_BITS = 32 * STRETCH_WORDS;
constexpr int ROUND_WORDS = THREADS * STRETCH_WORDS + MOST_TOKEN_BITS / 32 + 3, HEADER_WORDS = MOST_HEADER_BITS / 32 + 4;
constexpr int ROWS = 4;  // Of cells, whose earlier bytes a warp fetches at once.
constexpr u32 KNOWN = 0x8000, EMPTY = 0xffff;
constexpr int STORED = 0, FIXED = 1, DYNAMIC = 2;
static_assert(STRETCH_WORDS % 2, "the stretches of a warp must begin in different banks");
static_assert(HEADER_WORDS <= ROUND_WORDS && TILE_BYTES <= KNOWN && TILE_BYTES % (ROWS * THREADS) == 0, "sizes");

struct Shared {
    // A byte's value and KNOWN. Or else first its distance less one, and then the place of the byte that it copies.
    alignas(16) volatile u16 cells[TILE_BYTES];
    u32 window[ROUND_WORDS];
    u32 ends[THREADS];
    int warp_bytes[THREADS / WARP];
    int first_stop[2];  // The first thread whose stretch holds a STOP. Passes take turns at the two.
    Codes codes;
};

// All threads hold the same. Bits count from the aligned word in which the stream begins.
struct Stream {
    const u32* words;
    long long at, end;
    byte* out;
    long long written, room_bytes;
};

// Fills the window from the word of the stream's next bit, and gives that bit's place in it.
__device__ inline int load_window(const Stream& stream, int count, Shared& shared) {
    __syncthreads();
    const long long first = stream.at / 32, words = (stream.end + 31) / 32;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) shared.window[i] = first + i < words ? stream.words[first + i] : 0;
    if (threadIdx.x == 0) shared.first_stop[0] = THREADS;
    __syncthreads();
    return stream.at % 32;
}

// The tokens that begin in one thread's bits.
struct Stretch {
    u32 start, end;
    int size_bytes;
    bool stops, ends_block;
};

// `last_bit` is where the stream ends. Past it there are only zeros, in which no guess would ever fall into step.
__device__ inline Stretch measure(u32 start, u32 limit, u32 last_bit, const Shared& shared) {
    Stretch found = {start, start, 0, false, false};
    while (found.end < min(limit, last_bit)) {
        const Token token = next_token(shared.window, found.end, shared.codes);
        if (!token.length) return {start, found.end, found.size_bytes, true, token.value == END_OF_BLOCK};
        found.size_bytes += token.length;
    }
    found.stops = found.end >= last_bit;
    return found;
}

// Each pass puts at least one more thread right. Those after the first STOP are left with no bytes.
__device__ inline Stretch find_stretch(u32 first_bit, u32 last_bit, Shared& shared, int& first_stop) {
    const u32 limit = first_bit + (threadIdx.x + 1) * STRETCH_BITS;
    Stretch own;
    u32 start = limit - STRETCH_BITS;
    bool has_moved = true;
    for (int turn = 0;; turn = 1 - turn) {
        if (has_moved) own = measure(start, limit, last_bit, shared);
        shared.ends[threadIdx.x] = own.end;
        if (own.stops) atomicMin(&shared.first_stop[turn], (int)threadIdx.x);
        __syncthreads();
        first_stop = shared.first_stop[turn];
        if (threadIdx.x == 0) shared.first_stop[1 - turn] = THREADS;
        else if (threadIdx.x <= first_stop) start = shared.ends[threadIdx.x - 1];
        has_moved = start != own.start;
        if (!__syncthreads_or(has_moved)) break;
    }
    if (threadIdx.x > first_stop) own.size_bytes = 0;
    return own;
}

// The bytes of the threads before this one.
__device__ inline int bytes_before(int own_bytes, Shared& shared, int& total_bytes) {
    int sum = own_bytes;
    for (int step = 1; step < WARP; step *= 2) {
        const int other = __shfl_up_sync(ALL_LANES, sum, step);
        sum += threadIdx.x % WARP >= step ? other : 0;
    }
    if (threadIdx.x % WARP == WARP - 1) shared.warp_bytes[threadIdx.x / WARP] = sum;
    __syncthreads();
    total_bytes = 0;
    for (int warp = 0; warp < THREADS / WARP; warp++) {
        total_bytes += shared.warp_bytes[warp];
        sum += warp < threadIdx.x / WARP ? shared.warp_bytes[warp] : 0;
    }
    return sum - own_bytes;
}

// Turns a tile's tokens into its bytes. A match has marked its first cell, and its first in each further row of 32.
// It is false in a thread that met a distance from before the stream's first byte.
__device__ inline bool write_tile(byte* out, int size, int history_bytes, Shared& shared) {
    const int lane = threadIdx.x % WARP;
    bool is_sound = true;
    for (int first = 0; first < size; first += ROWS * THREADS) {
        u32 cells[ROWS];
        int earlier[ROWS];  // Where a byte before the tile lies, or 0.
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const int place = first + row * THREADS + threadIdx.x;
            const u32 own = shared.cells[place], marks = __ballot_sync(ALL_LANES, own != EMPTY);
            cells[row] = __shfl_sync(ALL_LANES, own, lane - __clz(marks << (WARP - 1 - lane)));
            const bool is_copy = place < size && cells[row] < KNOWN;
            const int source = is_copy ? place - 1 - (int)cells[row] : 0;
            is_sound &= source >= -history_bytes;
            earlier[row] = source < 0 && is_sound ? source : 0;
            if (is_copy) cells[row] = source < 0 ? KNOWN : source;
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) cells[row] |= earlier[row] ? out[earlier[row]] : 0;
#pragma unroll
        for (int row = 0; row < ROWS; row++) shared.cells[first + row * THREADS + threadIdx.x] = cells[row];
    }
    __syncthreads();
    // Each byte shows how far back it has got, which shortens the way for others. A cell is right whenever it is read.
    for (int place = threadIdx.x; place < size; place += THREADS) {
        u32 cell = shared.cells[place];
        while (!(cell & KNOWN)) shared.cells[place] = cell = shared.cells[cell];
        out[place] = cell;
    }
    return is_sound;
}

// Decodes this thread's stretch once more, to the bytes from `place` on among the round's `total_bytes`.
__device__ inline bool write_round(const Stream& stream, Stretch own, int place, int total_bytes, Shared& shared) {
    const int end = place + own.size_bytes;
    bool is_sound = true;
    Token token = {};
    for (int start = 0; start < total_bytes; start += TILE_BYTES) {
        const int size = min(TILE_BYTES, total_bytes - start);
        __syncthreads();
        for (int i = threadIdx.x; 8 * i < size; i += THREADS) ((uint4*)shared.cells)[i] = {~0u, ~0u, ~0u, ~0u};
        __syncthreads();
        while (place < min(end, start + size)) {
            if (!token.length) token = next_token(shared.window, own.start, shared.codes);
            shared.cells[place - start] = token.distance ? token.distance - 1 : KNOWN | token.value;
            const int step = min((int)token.length, WARP - place % WARP);
            place += step, token.length -= step;
        }
        __syncthreads();
        const long long before = stream.written + start;
        is_sound &= write_tile(stream.out + before, size, before < KNOWN ? before : KNOWN, shared);
    }
    return is_sound;
}

__device__ inline bool decode_tokens(Stream& stream, Shared& shared) {
    for (int first_stop = THREADS; first_stop == THREADS;) {
        const int first_bit = load_window(stream, ROUND_WORDS, shared);
        const long long window_at = stream.at - first_bit, bits_left = stream.end - window_at;
        if (bits_left <= first_bit) return false;
        const u32 last_bit = bits_left < 64 * ROUND_WORDS ? bits_left : 64 * ROUND_WORDS;
        const Stretch own = find_stretch(first_bit, last_bit, shared, first_stop);
        int total_bytes;
        const int place = bytes_before(own.size_bytes, shared, total_bytes);
        if (total_bytes > stream.room_bytes - stream.written) return false;
        const bool is_sound = write_round(stream, own, place, total_bytes, shared);
        if (__syncthreads_or(!is_sound || (threadIdx.x == first_stop && !own.ends_block))) return false;
        stream.at = window_at + shared.ends[min(first_stop, THREADS - 1)], stream.written += total_bytes;
    }
    return true;
}

// `at` is the bit after the block's first three, in the window.
__device__ inline bool copy_stored(Stream& stream, int at, const Shared& shared) {
    const int aligned = (at + 7) / 8 * 8;
    const u32 lengths = peek(shared.window, aligned);
    const int size = lengths & 0xffff;
    const long long first = (stream.at - stream.at % 32 + aligned) / 8 + 4;
    stream.at = 8 * (first + size);
    if ((size ^ lengths >> 16) != 0xffff || stream.at > stream.end) return false;
    if (size > stream.room_bytes - stream.written) return false;
    const byte* __restrict__ from = (const byte*)stream.words + first;
    byte* __restrict__ to = stream.out + stream.written;
#pragma unroll 8
    for (int i = threadIdx.x; i < size; i += THREADS) to[i] = from[i];
    stream.written += size;
    return true;
}

__device__ inline bool decode_blocks(Stream& stream, Shared& shared) {
    for (bool is_last = false; !is_last;) {
        int at = load_window(stream, HEADER_WORDS, shared);
        const int header = peek(shared.window, at), kind = header >> 1 & 3;
        is_last = header & 1;
        if (kind == STORED) {
            if (!copy_stored(stream, at + 3, shared)) return false;
            continue;
        }
        if (kind == DYNAMIC) at = read_dynamic_codes(shared.window, at + 3, shared.codes);
        else at = kind == FIXED ? make_fixed_codes(at + 3, shared.codes) : -1;
        if (at < 0) return false;
        stream.at += at - stream.at % 32;
        if (!decode_tokens(stream, shared)) return false;
    }
    return (stream.at + 7) / 8 == stream.end / 8;
}

// A piece is a raw stream and then its checksum.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    inflate(const byte* const* sources, const long long* source_bytes, byte* const* targets,
            const long long* target_bytes, int* statuses, long long* sizes) {
    __shared__ Shared shared;
    const byte* source = sources[blockIdx.x];
    const long long skew = (size_t)source % 4, end = skew + source_bytes[blockIdx.x] - CHECKSUM_BYTES;
    Stream stream = {(const u32*)(source - skew), 8 * skew, 8 * end, targets[blockIdx.x], 0, target_bytes[blockIdx.x]};
    const bool is_sound = decode_blocks(stream, shared);
    if (threadIdx.x == 0) statuses[blockIdx.x] = !is_sound, sizes[blockIdx.x] = stream.written;
}
