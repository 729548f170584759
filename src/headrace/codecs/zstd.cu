// Decodes zstd frames in three kernels, each as parallel as the format allows.
//
//   find_blocks      a thread for each frame lists its blocks
//   decode_streams   a thread for each bit stream of each block decodes literals or sequences into the scratch
//   write_frames     a thread block for each frame turns those into bytes, thousands at a time
//
// No read or write leaves a frame, its target or the scratch, whatever the frame holds, and every loop ends.

#ifndef BYTES_PER_BLOCK
#define BYTES_PER_BLOCK 2048
#define SPARE_BLOCKS 4
#define HEAP_BYTES_PER_BLOCK 48
#define MOST_FRAME_BYTES (1 << 30)
#define THREADS 1024
#endif

#include "zstd_blocks.cuh"
#include "zstd_tables.cuh"
#include "zstd_streams.cuh"

// A tile is the bytes that a thread block writes at once. A warp has ROWS rows of it, and a thread a byte of each.
constexpr int ROWS = 8, TILE_BYTES = THREADS * ROWS, TILE_ROWS = TILE_BYTES / WARP;
constexpr int TILE_SEQUENCES = TILE_BYTES / SHORTEST_MATCH + 3;
constexpr u32 KNOWN = 0x8000;

struct Tile {
    u64 sequences[TILE_SEQUENCES];  // From the one before the tile's first.
    u32 ends[2][TILE_ROWS];         // A bit for each byte before which a sequence ends. Tiles take turns at the two.
    volatile u16 cells[TILE_BYTES];  // A byte's value and KNOWN, or the place of an earlier byte that it copies.
};

__device__ inline void load_sequences(const Block& block, int first, int start, Tile& tile, u32* ends) {
    const int count = min(block.sequence_count + 2 - first, TILE_SEQUENCES);
    const u64* sequences = block.sequences + first;
    u64 loaded[(TILE_SEQUENCES + THREADS - 1) / THREADS];
#pragma unroll
    for (int k = 0; k * THREADS < TILE_SEQUENCES; k++) loaded[k] = sequences[min(threadIdx.x + k * THREADS, count - 1)];
#pragma unroll
    for (int k = 0; k * THREADS < TILE_SEQUENCES; k++) {
        const int i = threadIdx.x + k * THREADS, end = end_of(loaded[k]) - start;
        if (i >= count) break;
        tile.sequences[i] = loaded[k];
        if (i && end < TILE_BYTES) atomicOr(&ends[end / WARP], 1u << end % WARP);
    }
}

// How many sequences end before this warp's rows, under how many end in the whole tile.
__device__ inline u32 count_ends(const u32* ends) {
    u32 counts = 0;
#pragma unroll
    for (int row = threadIdx.x % WARP; row < TILE_ROWS; row += WARP)
        counts += __popc(ends[row]) * (0x10000 + (row < threadIdx.x / WARP * ROWS));
    for (int step = WARP / 2; step; step /= 2) counts += __shfl_xor_sync(0xffffffff, counts, step);
    return counts;
}

// Writes a block that has sequences to `out`, which follows the `written` bytes of its frame. `turn` counts tiles.
__device__ inline bool write_sequences(const Block& block, byte* out, int written, const u32 (&recent)[3], Tile& tile,
                                       int& turn) {
    const byte* literals = block.literal_kind >= COMPRESSED ? block.literals : block.section;
    const int literal_mask = block.literal_kind == RLE ? 0 : -1, size = block.decoded_bytes;
    const int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * ROWS;
    bool is_sound = true;
    for (int start = 0, first = 0; start < size; start += TILE_BYTES, turn++) {
        u32* ends = tile.ends[turn % 2];
        load_sequences(block, first, start, tile, ends);
        __syncthreads();  // Earlier tiles are written by now, too.
        if (threadIdx.x < TILE_ROWS) tile.ends[1 - turn % 2][threadIdx.x] = 0;
        const u32 counts = count_ends(ends);
        first += counts >> 16;

        // Each byte finds its sequence, and from that a literal, a byte before the tile, or one inside it.
        u32 cells[ROWS];
        const byte* from[ROWS];
        int ended = counts & 0xffff;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const u32 row_ends = ends[first_row + row];
            const int place = start + (first_row + row) * WARP + lane;
            const int number = ended + __popc(row_ends << (WARP - 1 - lane));
            ended += __popc(row_ends);
            cells[row] = KNOWN, from[row] = nullptr;
            if (place >= size) continue;
            const u64 before = tile.sequences[number], sequence = tile.sequences[number + 1];
            const int literal = literal_end_of(before) + place - end_of(before);
            const int into_match = literal - literal_end_of(sequence);
            if (into_match < 0) {
                from[row] = literals + (literal & literal_mask);
                continue;
            }
            const u32 offset = true_offset(offset_of(sequence), recent);
            if (offset - 1 >= (u32)(written + place - into_match)) {
                is_sound = false;
                continue;
            }
            int source = place - offset;
            if (into_match >= offset) source -= into_match / offset * offset;  // The match repeats itself.
            if (source < start) from[row] = out + source;
            else cells[row] = source - start;
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) cells[row] |= from[row] ? *from[row] : 0;
#pragma unroll
        for (int row = 0; row < ROWS; row++) tile.cells[(first_row + row) * WARP + lane] = cells[row];
        __syncthreads();

        // Each byte follows its copies back to a value, and shows how far it got, which shortens the way for others.
        // A cell is right whenever it is read, so no thread waits for another.
        for (bool is_done = false; !is_done;) {
            is_done = true;
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                if (cells[row] & KNOWN) continue;
                cells[row] = tile.cells[cells[row]];
                tile.cells[(first_row + row) * WARP + lane] = cells[row];
                is_done &= cells[row] >= KNOWN;
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const int place = start + (first_row + row) * WARP + lane;
            if (place < size) out[place] = cells[row];
        }
    }
    return is_sound;
}

__device__ inline void write_literals(const Block& block, byte* __restrict__ out) {
    const byte* __restrict__ literals = block.literal_kind >= COMPRESSED ? block.literals : block.section;
    const int literal_mask = block.literal_kind == RLE ? 0 : -1, size = block.literal_count;
#pragma unroll 8
    for (int i = threadIdx.x; i < size; i += THREADS) out[i] = literals[i & literal_mask];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    write_frames(const Frame* frames, const Block* blocks, byte* const* targets, const long long* target_bytes,
                 int* statuses, long long* sizes) {
    __shared__ Tile tile;
    if (threadIdx.x < TILE_ROWS) tile.ends[0][threadIdx.x] = 0;
    if (__syncthreads_or(statuses[blockIdx.x])) return;
    const Frame frame = frames[blockIdx.x];
    const int room_bytes = target_bytes[blockIdx.x];
    u32 recent[3] = {1, 4, 8};
    int written = 0, turn = 0;
    for (int i = 0; i < frame.block_count; i++) {
        const Block block = blocks[frame.first_block + i];
        byte* out = targets[blockIdx.x] + written;
        if (block.decoded_bytes > room_bytes - written) {
            statuses[blockIdx.x] = 1;
            return;
        }
        if (block.sequence_count) {
            if (!write_sequences(block, out, written, recent, tile, turn)) statuses[blockIdx.x] = 1;
            const u32 before[3] = {recent[0], recent[1], recent[2]};
            for (int k = 0; k < 3; k++) recent[k] = true_offset(block.recent[k], before);
        } else {
            write_literals(block, out);
        }
        written += block.decoded_bytes;
    }
    if (threadIdx.x == 0) sizes[blockIdx.x] = written;
}
