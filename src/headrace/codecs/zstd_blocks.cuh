// The blocks of zstd frames: where their sections lie, and where their literals and sequences are to go.
// Names and numbers are those of RFC 8878.

using byte = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int BLOCK_BYTES = 128 << 10, SHORTEST_MATCH = 3;
// Kinds of block, and of literals. Literals of kind 3 are compressed with the tree of an earlier block.
constexpr int RAW = 0, RLE = 1, COMPRESSED = 2;
constexpr int PREDEFINED = 0, REPEATED = 3;  // Modes of a table, beside RLE and COMPRESSED.
constexpr int LITERAL_LENGTHS = 0, OFFSETS = 1, MATCH_LENGTHS = 2;

// A raw or RLE block counts as one that has such literals and no sequences.
struct Block {
    const byte* section;   // The literals as they are stored, after their header.
    const byte* modes;     // The sequences, from the byte that gives the modes of their three tables.
    byte* literals;        // Where Huffman-coded literals are decoded to.
    u64* sequences;        // Where the sequences are decoded to, between an empty one and the last literals.
    int frame, literal_kind, streams, section_bytes, literal_count, sequence_count, sequence_bytes;
    int tree_from, table_from[3];  // The blocks that describe its Huffman tree and its tables.
    int decoded_bytes;
    u32 recent[3];  // The three recent offsets at its end.
    int unused;
};
static_assert(sizeof(Block) == 96, "zstd.py allows for this size");

struct Frame { int first_block, block_count; };

// What the frames have taken of the scratch so far.
struct Taken { u64 blocks, heap_bytes; };

__device__ inline int highest_bit(u32 value) { return 31 - __clz(value); }

// Up to eight bytes as a little-endian number. Those at `size` or beyond count as zeros.
__device__ inline u64 little_endian(const byte* data, int size, int at, int count) {
    u64 value = 0;
    for (int i = 0; i < count && at + i < size; i++) value |= (u64)data[at + i] << 8 * i;
    return value;
}

__device__ inline bool find_literals(const byte* content, int size, Block& block) {
    const u64 header = little_endian(content, size, 0, 5);
    const int kind = header & 3, format = header >> 2 & 3;
    int header_bytes;
    if (kind == RAW || kind == RLE) {
        header_bytes = format == 1 ? 2 : format == 3 ? 3 : 1;
        block.literal_count = (header & ((1 << 8 * header_bytes) - 1)) >> (header_bytes == 1 ? 3 : 4);
        block.section_bytes = kind == RLE ? 1 : block.literal_count;
    } else {
        const int bits = format < 2 ? 10 : format == 2 ? 14 : 18;
        header_bytes = (4 + 2 * bits) / 8;
        block.literal_count = header >> 4 & ((1 << bits) - 1);
        block.section_bytes = header >> (4 + bits) & ((1 << bits) - 1);
        block.streams = format ? 4 : 1;
    }
    block.literal_kind = kind;
    block.section = content + header_bytes;
    return block.literal_count <= BLOCK_BYTES && header_bytes + block.section_bytes < size;
}

__device__ inline bool find_sequences(const byte* start, int size, Block& block) {
    const int header = little_endian(start, size, 0, 3), first = header & 255;
    const int header_bytes = first < 128 ? 1 : first < 255 ? 2 : 3;
    if (first < 128) block.sequence_count = first;
    else if (first < 255) block.sequence_count = (first - 128) << 8 | (header >> 8 & 255);
    else block.sequence_count = (header >> 8) + 0x7f00;
    block.modes = start + header_bytes;
    block.sequence_bytes = size - header_bytes;
    if (!block.sequence_count) return block.sequence_bytes == 0;
    return block.sequence_bytes > 1 && !(*block.modes & 3) && block.sequence_count <= BLOCK_BYTES / SHORTEST_MATCH;
}

__device__ inline int table_mode(const Block& block, int table) { return *block.modes >> (6 - 2 * table) & 3; }

// The start of a frame's first block, or `size` if its header has what this decoder lacks.
__device__ inline int skip_frame_header(const byte* frame, int size) {
    const u64 header = little_endian(frame, size, 0, 5);
    const int descriptor = header >> 32, is_single = descriptor >> 5 & 1, size_flag = descriptor >> 6;
    if ((u32)header != 0xfd2fb528 || descriptor & 0x0f) return size;  // A dictionary or a checksum.
    return 5 + !is_single + (size_flag || is_single ? 1 << size_flag : 0);
}

// Counts a frame's blocks and the heap that they need. Given `blocks`, it also fills those from `first` on.
__device__ bool walk_frame(const byte* frame, int size, int number, Block* blocks, int first, byte* heap,
                           int& count, u64& heap_bytes) {
    int at = skip_frame_header(frame, size), tree_from = -1, table_from[3] = {-1, -1, -1};
    count = 0, heap_bytes = 0;
    for (bool is_last = false; !is_last; count++) {
        const int header = little_endian(frame, size, at, 3), kind = header >> 1 & 3, length = header >> 3;
        const int stored_bytes = kind == RLE ? 1 : length;
        if (kind > COMPRESSED || length > BLOCK_BYTES || stored_bytes + 3 > size - at) return false;
        const byte* content = frame + at + 3;
        is_last = header & 1;
        at += 3 + stored_bytes;

        Block block = {};
        block.frame = number, block.section = content, block.literal_kind = kind, block.literal_count = length;
        if (kind == COMPRESSED) {
            if (!find_literals(content, length, block)) return false;
            const byte* rest = block.section + block.section_bytes;
            if (!find_sequences(rest, content + length - rest, block)) return false;
        }
        block.decoded_bytes = block.literal_count;
        if (block.literal_kind >= COMPRESSED) {
            if (block.literal_kind == COMPRESSED) tree_from = first + count;
            if (tree_from < 0) return false;
            block.tree_from = tree_from;
            block.literals = heap + heap_bytes;
            heap_bytes += (block.literal_count + 15) & ~15;
        }
        if (block.sequence_count) {
            for (int table = 0; table < 3; table++) {
                if (table_mode(block, table) != REPEATED) table_from[table] = first + count;
                if (table_from[table] < 0) return false;
                block.table_from[table] = table_from[table];
            }
            block.sequences = (u64*)(heap + heap_bytes);
            heap_bytes += (8 * (block.sequence_count + 2) + 15) & ~15;
        }
        if (blocks) blocks[first + count] = block;
    }
    return at == size;
}

// A thread for each frame. No frame takes more of the scratch than zstd.py allowed for one of its size.
extern "C" __global__ void find_blocks(const byte* const* sources, const long long* source_bytes,
                                       const long long* target_bytes, long long frame_count, Taken* taken,
                                       Frame* frames, Block* blocks, byte* heap, int* statuses) {
    const long long number = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (number >= frame_count) return;
    const byte* frame = sources[number];
    const long long size = source_bytes[number], decoded_bytes = target_bytes[number];
    const long long most_blocks = decoded_bytes / BYTES_PER_BLOCK + SPARE_BLOCKS;
    int count;
    u64 heap_bytes;
    const bool is_sound = decoded_bytes <= MOST_FRAME_BYTES && size <= 2ll * MOST_FRAME_BYTES - 1 &&
                          walk_frame(frame, size, number, nullptr, 0, heap, count, heap_bytes) &&
                          count <= most_blocks &&
                          heap_bytes <= decoded_bytes * 8 / SHORTEST_MATCH + most_blocks * HEAP_BYTES_PER_BLOCK;
    statuses[number] = !is_sound;
    if (!is_sound) return;
    const int first = atomicAdd(&taken->blocks, (u64)count);
    heap += atomicAdd(&taken->heap_bytes, heap_bytes);
    walk_frame(frame, size, number, blocks, first, heap, count, heap_bytes);
    frames[number] = {first, count};
}
