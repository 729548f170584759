// Building zstd's decoding tables from their descriptions. One thread builds one table.

constexpr int MOST_SYMBOLS = 53, MOST_TREE_BITS = 11;

// How often each symbol occurs, out of 2^log. A count of -1 stands for "less than one".
struct Distribution {
    short counts[MOST_SYMBOLS];
    int symbols, log;
};

// Gives the bytes that the description takes, or 0 if it is damaged.
__device__ __noinline__ int read_distribution(const byte* data, int size, int most_symbols, int most_log,
                                              Distribution& found) {
    int bit = 4, symbol = 0;
    found.log = (little_endian(data, size, 0, 1) & 15) + 5;
    if (found.log > most_log) return 0;
    for (int left = 1 << found.log; left > 0;) {
        if (symbol == most_symbols) return 0;
        const int bits = highest_bit(left + 1) + 1, half = 1 << (bits - 1), short_values = 2 * half - left - 2;
        int value = little_endian(data, size, bit / 8, 3) >> bit % 8 & (2 * half - 1);
        const bool is_short = value % half < short_values;
        bit += bits - is_short;
        value = is_short ? value % half : value >= half ? value - short_values : value;
        found.counts[symbol++] = value - 1;
        left -= value ? value - 1 : 1;
        for (int zeros = value == 1 ? 3 : 0; zeros == 3; bit += 2) {
            zeros = little_endian(data, size, bit / 8, 2) >> bit % 8 & 3;
            if (symbol + zeros > most_symbols) return 0;
            for (int i = 0; i < zeros; i++) found.counts[symbol++] = 0;
        }
    }
    found.symbols = symbol;
    return bit <= 8 * size ? (bit + 7) / 8 : 0;
}

// An entry of an FSE table is a symbol in six bits, under a number from which the next state follows.
__device__ inline int symbol_of(u32 entry) { return entry & 63; }
__device__ inline int state_bits(u32 entry, int log) { return log - highest_bit(entry >> 6); }
__device__ inline int state_base(u32 entry, int log) { return ((entry >> 6) << state_bits(entry, log)) - (1 << log); }

// It uses up the distribution's counts.
__device__ __noinline__ void build_fse_table(Distribution& distribution, u16* table) {
    short* counts = distribution.counts;
    const int size = 1 << distribution.log, step = size / 2 + size / 8 + 3;
    int common = size, place = 0;
    for (int symbol = 0; symbol < distribution.symbols; symbol++)
        if (counts[symbol] < 0) table[--common] = symbol;
    for (int symbol = 0; symbol < distribution.symbols; symbol++) {
        const int count = counts[symbol];
        for (int i = 0; i < count; i++) {
            table[place] = symbol;
            do place = (place + step) & (size - 1);
            while (place >= common);
        }
        if (count < 0) counts[symbol] = 1;
    }
    for (int state = 0; state < size; state++) table[state] |= counts[table[state]]++ << 6;
}

__device__ const signed char PREDEFINED_COUNTS[3][MOST_SYMBOLS] = {
    {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1},
    {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
    {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
     1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}};

// Reads a block's descriptions as far as that of table `last`, which it leaves in `found` unless it is repeated.
// Gives the byte after it, counted from the modes, or 0 if one is damaged.
__device__ __noinline__ int read_descriptions(const Block& block, int last, Distribution& found) {
    int at = 1;
    for (int table = 0; table <= last; table++) {
        const int most_symbols = table == LITERAL_LENGTHS ? 36 : table == OFFSETS ? 32 : 53;
        const int mode = table_mode(block, table), left = block.sequence_bytes - at;
        if (mode == COMPRESSED) {
            const int used = read_distribution(block.modes + at, left, most_symbols, table == OFFSETS ? 8 : 9, found);
            if (!used) return 0;
            at += used;
        } else if (mode == RLE) {
            if (left < 1 || block.modes[at] >= most_symbols) return 0;
            found.symbols = block.modes[at++] + 1, found.log = 0;
            for (int symbol = 0; symbol < found.symbols; symbol++) found.counts[symbol] = symbol == found.symbols - 1;
        } else if (mode == PREDEFINED) {
            found.symbols = most_symbols, found.log = table == OFFSETS ? 5 : 6;
            for (int symbol = 0; symbol < most_symbols; symbol++)
                found.counts[symbol] = PREDEFINED_COUNTS[table][symbol];
        }
    }
    return at;
}

// The weights of a Huffman tree that two FSE states in turn give. Returns how many, or 0 if they are damaged.
__device__ int read_coded_weights(const byte* data, int size, byte* weights) {
    Distribution distribution;
    u16 table[64];
    const int used = read_distribution(data, size, MOST_TREE_BITS + 1, 6, distribution), log = distribution.log;
    if (!used || used == size || !data[size - 1]) return 0;
    build_fse_table(distribution, table);
    data += used, size -= used;
    int bit = 8 * (size - 1) + highest_bit(data[size - 1]);
    auto take = [&](int bits) {
        bit -= bits;
        return bit < 0 ? 0 : (int)little_endian(data, size, bit / 8, 2) >> bit % 8 & ((1 << bits) - 1);
    };
    int state = take(log), other = take(log), count = 0;
    if (bit < 0) return 0;
    while (bit >= 0) {
        if (count > 253) return 0;
        const u32 entry = table[state];
        weights[count++] = symbol_of(entry);
        state = other;
        other = state_base(entry, log) + take(state_bits(entry, log));
    }
    weights[count++] = symbol_of(table[state]);
    return count;
}

// How long the description of a block's Huffman tree is.
__device__ inline int tree_bytes(const Block& block) {
    const int header = little_endian(block.section, block.section_bytes, 0, 1);
    return 1 + (header < 128 ? header : (header - 126) / 2);
}

// The table has an entry for each value of the next bits: a literal, over the bits that its code really takes.
// Gives the bits that index the table, or 0 if the tree is damaged.
__device__ int build_huffman_table(const Block& block, u16* table) {
    if (tree_bytes(block) > block.section_bytes) return 0;
    const int header = block.section[0];
    byte weights[256];
    int count = header - 127;
    if (header < 128) count = read_coded_weights(block.section + 1, header, weights);
    else for (int i = 0; i < count; i++) weights[i] = block.section[1 + i / 2] >> (i % 2 ? 0 : 4) & 15;

    int total = 0;
    for (int i = 0; i < count; i++) total += 1 << weights[i] >> 1;
    if (!total) return 0;
    const int bits = highest_bit(total) + 1, rest = (1 << bits) - total;
    if (bits > MOST_TREE_BITS || rest & (rest - 1)) return 0;
    weights[count++] = highest_bit(rest) + 1;  // The last weight is what completes the tree.

    u16 starts[MOST_TREE_BITS + 2] = {};
    for (int i = 0; i < count; i++) starts[weights[i] + 1] += 1 << weights[i] >> 1;
    if (!starts[2]) return 0;  // No code is as long as the tree claims.
    for (int weight = 2; weight <= bits; weight++) starts[weight] += starts[weight - 1];
    for (int literal = 0; literal < count; literal++) {
        const int weight = weights[literal], entries = 1 << weight >> 1, start = starts[weight];
        for (int i = 0; i < entries; i++) table[start + i] = literal << 8 | (bits + 1 - weight);
        starts[weight] = start + entries;
    }
    return bits;
}
