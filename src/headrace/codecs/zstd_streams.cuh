// Decoding the bit streams of zstd blocks. A stream is serial, so a thread takes each, and a warp takes several.

constexpr int WARP = 32, SEQUENCE_BLOCKS = 16, LITERAL_BLOCKS = WARP / 4;
constexpr int WINDOW_VECTORS = 9, WINDOW_WORDS = 4 * WINDOW_VECTORS + 1;

// Reads a stream from its end to its start, through a window in shared memory. A warp waits for global memory
// as a whole, so its threads move their windows together and seldom. `STRIDE` threads interleave their words.
template <int STRIDE>
struct BackwardBits {
    u32* window;
    const uint4* vectors;  // Aligned, at or before the stream's start.
    int first_bit;         // The stream's first.
    int window_vector;     // The first in the window. It may be negative.
    int bit;               // The unread bits end here, counted from the window's start.

    __device__ bool open(const byte* data, int size) {
        if (size < 1 || !data[size - 1]) return false;
        const int skew = (size_t)data % 16;
        vectors = (const uint4*)(data - skew), first_bit = 8 * skew, window_vector = 0;
        bit = 8 * (skew + size - 1) + highest_bit(data[size - 1]);
        return true;
    }

    // After this, over 1,024 bits of the window are unread. A damaged stream may run on past its start, into zeros.
    __device__ void move_window() {
        const int shift = ((bit + 127) >> 7) - WINDOW_VECTORS;
        window_vector += shift, bit -= 128 * shift;
        uint4 loaded[WINDOW_VECTORS];
#pragma unroll
        for (int i = 0; i < WINDOW_VECTORS; i++)
            loaded[i] = window_vector + i < 0 ? uint4{} : vectors[window_vector + i];
#pragma unroll
        for (int i = 0; i < WINDOW_VECTORS; i++) {
            u32* words = window + 4 * i * STRIDE;
            words[0] = loaded[i].x, words[STRIDE] = loaded[i].y;
            words[2 * STRIDE] = loaded[i].z, words[3 * STRIDE] = loaded[i].w;
        }
    }

    // The 32 bits that end at `end`, the next one highest.
    __device__ u32 peek(int end) const {
        const u32* words = window + ((end >> 5) - 1) * STRIDE;
        return __funnelshift_r(words[0], words[STRIDE], end);
    }

    __device__ bool is_used_up() const { return 128 * window_vector + bit == first_bit; }
};

// Takes the highest `count` bits, from 0 to 31, out of `bits`.
__device__ inline u32 take(u32& bits, int count) {
    const u32 value = __funnelshift_l(bits, 0, count);
    bits <<= count;
    return value;
}

// The next COUNT literals, up to four, with the first in the lowest byte.
template <int COUNT>
__device__ inline u32 next_literals(BackwardBits<WARP>& stream, const u16* table, int table_bits) {
    u32 high = stream.peek(stream.bit), low = stream.peek(stream.bit - 32), literals = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const u32 entry = table[high >> (32 - table_bits)];
        high = __funnelshift_l(low, high, entry);  // The shift is the entry's lowest five bits.
        low = __funnelshift_l(0, low, entry);
        stream.bit -= entry & 31;
        literals |= entry >> 8 << 8 * i;
    }
    return literals;
}

__device__ bool decode_literal_stream(const Block& block, int number, const u16* table, int table_bits,
                                      u32* window) {
    const int skipped = block.literal_kind == COMPRESSED ? tree_bytes(block) : 0;
    const byte* data = block.section + skipped;
    int size = block.section_bytes - skipped, count = block.literal_count;
    byte* out = block.literals;
    if (block.streams == 4) {
        const u64 sizes = little_endian(data, size, 0, 6);
        const int share = (count + 3) / 4;
        int start = 6;
        for (int i = 0; i < number; i++) start += (u16)(sizes >> 16 * i);
        const int end = number == 3 ? size : start + (u16)(sizes >> 16 * number);
        if (count < 6 || end > size) return false;
        data += start, size = end - start;
        out += number * share, count = min(share, count - number * share);
    }
    BackwardBits<WARP> stream = {window};
    if (!stream.open(data, size)) return false;

    stream.move_window();
    for (; count && (size_t)out % 16; count--) *out++ = next_literals<1>(stream, table, table_bits);
    while (count >= 16) {
        stream.move_window();
        for (; count >= 16 && stream.bit >= 12 * MOST_TREE_BITS + 64; count -= 16, out += 16) {
            uint4 literals;
            literals.x = next_literals<4>(stream, table, table_bits);
            literals.y = next_literals<4>(stream, table, table_bits);
            literals.z = next_literals<4>(stream, table, table_bits);
            literals.w = next_literals<4>(stream, table, table_bits);
            *(uint4*)out = literals;
        }
    }
    stream.move_window();
    for (; count; count--) *out++ = next_literals<1>(stream, table, table_bits);
    return stream.is_used_up();
}

struct LiteralMemory {
    u16 tables[LITERAL_BLOCKS][1 << MOST_TREE_BITS];
    u32 windows[WINDOW_WORDS * WARP];
    int table_bits[LITERAL_BLOCKS];
};

// Four threads take a block: the first builds its table, and then each decodes one of its streams.
__device__ void decode_literals(const Block* blocks, int block_count, LiteralMemory& memory, int* statuses) {
    const int slot = threadIdx.x / 4, number = threadIdx.x % 4;
    for (int first = blockIdx.x * LITERAL_BLOCKS; first < block_count; first += gridDim.x * LITERAL_BLOCKS) {
        const Block& block = blocks[min(first + slot, block_count - 1)];
        const bool has_stream = first + slot < block_count && number < block.streams;
        if (has_stream && number == 0)
            memory.table_bits[slot] = build_huffman_table(blocks[block.tree_from], memory.tables[slot]);
        __syncthreads();
        if (has_stream) {
            const int bits = memory.table_bits[slot];
            if (!bits || !decode_literal_stream(block, number, memory.tables[slot], bits, memory.windows + threadIdx.x))
                statuses[block.frame] = 1;
        }
        __syncthreads();
    }
}

// A decoded sequence holds where its literals end among the block's, where its match ends in the decoded block,
// and the match's offset.
__device__ inline u64 sequence_of(u32 literal_end, u32 end, u32 offset) {
    return literal_end | (u64)end << 18 | (u64)offset << 36;
}
__device__ inline int literal_end_of(u64 sequence) { return sequence & 0x3ffff; }
__device__ inline int end_of(u64 sequence) { return sequence >> 18 & 0x3ffff; }
__device__ inline u32 offset_of(u64 sequence) { return sequence >> 36; }

// A block begins with three recent offsets that only the block before it knows. It is decoded with the highest
// offsets standing in for them. A sequence may take one from a recent offset, so they are 2^16 apart.
constexpr u32 HIGHEST_OFFSET = (1 << 28) - 1, FIRST_STAND_IN = (1 << 28) - (3 << 16);
__device__ inline u32 stand_in(int recent) { return HIGHEST_OFFSET - (recent << 16); }
__device__ inline u32 true_offset(u32 offset, const u32 (&recent)[3]) {
    if (offset < FIRST_STAND_IN) return offset;
    const u32 which = (HIGHEST_OFFSET - offset) >> 16, less = (HIGHEST_OFFSET - offset) & 0xffff;
    return (which == 0 ? recent[0] : which == 1 ? recent[1] : recent[2]) - less;
}

// The extra bits of each code of a literal length from 16 on, and of a match length from 32 on.
__device__ const byte LITERAL_BITS[20] = {1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
__device__ const byte MATCH_BITS[21] = {1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};

struct SequenceTables { u16 literal_lengths[512], offsets[256], match_lengths[512]; };
struct SequenceMemory {
    SequenceTables tables[SEQUENCE_BLOCKS];
    u32 windows[WINDOW_WORDS * SEQUENCE_BLOCKS];
    u32 literal_codes[36], match_codes[53];  // A code's least length, over five bits that count its extra bits.
};

__device__ void list_codes(u32* codes, int count, int first_length, int plain, const byte* extra_bits) {
    for (int code = 0, length = first_length; code < count; code++) {
        const int bits = code < plain ? 0 : extra_bits[code - plain];
        codes[code] = length << 5 | bits;
        length += 1 << bits;
    }
}

// Gives the table's log, or -1 if its description is damaged.
__device__ int build_sequence_table(const Block* blocks, const Block& block, int table, u16* entries) {
    Distribution distribution;
    if (!read_descriptions(blocks[block.table_from[table]], table, distribution)) return -1;
    build_fse_table(distribution, entries);
    return distribution.log;
}

__device__ bool decode_sequence_stream(const Block* blocks, Block& block, SequenceMemory& memory) {
    SequenceTables& tables = memory.tables[threadIdx.x];
    const int literal_log = build_sequence_table(blocks, block, LITERAL_LENGTHS, tables.literal_lengths);
    const int offset_log = build_sequence_table(blocks, block, OFFSETS, tables.offsets);
    const int match_log = build_sequence_table(blocks, block, MATCH_LENGTHS, tables.match_lengths);
    Distribution passed;
    const int start = read_descriptions(block, MATCH_LENGTHS, passed);
    BackwardBits<SEQUENCE_BLOCKS> stream = {memory.windows + threadIdx.x};
    if (literal_log < 0 || offset_log < 0 || match_log < 0 || !start) return false;
    if (!stream.open(block.modes + start, block.sequence_bytes - start)) return false;

    stream.move_window();
    u32 bits = stream.peek(stream.bit);
    u32 literal_entry = tables.literal_lengths[take(bits, literal_log)];
    u32 offset_entry = tables.offsets[take(bits, offset_log)];
    u32 match_entry = tables.match_lengths[take(bits, match_log)];
    int state_bit_count = literal_log + offset_log + match_log;
    stream.bit -= state_bit_count;

    u32 latest = stand_in(0), second = stand_in(1), third = stand_in(2), literal_end = 0, end = 0;
    u64* out = block.sequences;
    *out++ = 0;
    bool is_damaged = false;
    for (int left = block.sequence_count; left;) {
        stream.move_window();
        for (; left && stream.bit >= 96; left--) {
            const u32 literal_code = memory.literal_codes[symbol_of(literal_entry)];
            const u32 match_code = memory.match_codes[symbol_of(match_entry)];
            const int offset_bits = symbol_of(offset_entry), match_bits = match_code & 31;
            const int literal_bits = literal_code & 31, lengths_at = stream.bit - offset_bits;
            const int states_at = lengths_at - match_bits - literal_bits;
            u32 for_offset = stream.peek(stream.bit), for_lengths = stream.peek(lengths_at);

            // The next sequence waits for its entries, so they are fetched first.
            bits = stream.peek(states_at);
            const int literal_step = state_bits(literal_entry, literal_log);
            const int match_step = state_bits(match_entry, match_log);
            const int offset_step = state_bits(offset_entry, offset_log);
            literal_entry = tables.literal_lengths[state_base(literal_entry, literal_log) + take(bits, literal_step)];
            match_entry = tables.match_lengths[state_base(match_entry, match_log) + take(bits, match_step)];
            offset_entry = tables.offsets[state_base(offset_entry, offset_log) + take(bits, offset_step)];
            state_bit_count = literal_step + match_step + offset_step;
            stream.bit = states_at - state_bit_count;

            const u32 value = (1u << offset_bits) + take(for_offset, offset_bits);
            const u32 match_length = (match_code >> 5) + take(for_lengths, match_bits);
            const u32 literal_length = (literal_code >> 5) + take(for_lengths, literal_bits);
            const u32 choice = value > 3 ? 4 : value - 1 + !literal_length;
            u32 offset = value > 3 ? value - 3 : latest - (choice == 3);
            offset = choice == 1 ? second : offset;
            offset = choice == 2 ? third : offset;
            third = choice > 1 ? second : third;
            second = choice > 0 ? latest : second;
            latest = offset;
            literal_end += literal_length, end += literal_length + match_length;
            is_damaged |= (value >= FIRST_STAND_IN) | (end > BLOCK_BYTES) | (offset == 0);
            *out++ = sequence_of(literal_end, end, offset);
        }
    }
    stream.bit += state_bit_count;  // No states follow the last sequence.
    end += block.literal_count - literal_end;
    *out = sequence_of(block.literal_count, end, 1);
    block.decoded_bytes = end;
    block.recent[0] = latest, block.recent[1] = second, block.recent[2] = third;
    return !is_damaged && literal_end <= block.literal_count && end <= BLOCK_BYTES && stream.is_used_up();
}

__device__ void decode_sequences(Block* blocks, int block_count, SequenceMemory& memory, int* statuses) {
    if (threadIdx.x == 0) list_codes(memory.literal_codes, 36, 0, 16, LITERAL_BITS);
    if (threadIdx.x == 1) list_codes(memory.match_codes, 53, SHORTEST_MATCH, 32, MATCH_BITS);
    __syncthreads();
    if (threadIdx.x >= SEQUENCE_BLOCKS) return;
    for (int i = blockIdx.x * SEQUENCE_BLOCKS + threadIdx.x; i < block_count; i += gridDim.x * SEQUENCE_BLOCKS)
        if (blocks[i].sequence_count && !decode_sequence_stream(blocks, blocks[i], memory))
            statuses[blocks[i].frame] = 1;
}

// A thread block is one warp. The first row of the grid decodes sequences, which take longer, and the second literals.
extern "C" __global__ void __launch_bounds__(WARP) decode_streams(const Taken* taken, Block* blocks, int* statuses) {
    __shared__ union {
        SequenceMemory sequences;
        LiteralMemory literals;
    } memory;
    if (blockIdx.y == 0) decode_sequences(blocks, taken->blocks, memory.sequences, statuses);
    else decode_literals(blocks, taken->blocks, memory.literals, statuses);
}
