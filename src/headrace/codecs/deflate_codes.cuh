// The Huffman codes of a deflate block: reading them from its header, and decoding with them.
// Names and numbers are those of RFC 1951. Every thread of the thread block calls the functions that have barriers.

constexpr int LONGEST_CODE = 15, LITERAL_SYMBOLS = 288, DISTANCE_SYMBOLS = 32, LENGTH_SYMBOLS = 19;

// An entry holds its code's length in 4 bits, a number of extra bits or a kind in the next 3, and a value in the rest.
constexpr u32 LITERAL = 6, STOP = 7;
constexpr u32 END_OF_BLOCK = 0, NO_SYMBOL = 511;  // The values of a STOP.

__device__ inline u32 entry_of(u32 value, u32 extra_or_kind) { return value << 7 | extra_or_kind << 4; }
__device__ inline u32 code_bits(u32 entry) { return entry & 15; }
__device__ inline u32 kind_of(u32 entry) { return entry >> 4 & 7; }
__device__ inline u32 value_of(u32 entry) { return entry >> 7; }

// The value is a literal, or the shortest length of a match.
__device__ inline u32 literal_entry(int symbol) {
    if (symbol < 256) return entry_of(symbol, LITERAL);
    if (symbol == 256) return entry_of(END_OF_BLOCK, STOP);
    if (symbol > 285) return entry_of(NO_SYMBOL, STOP);
    if (symbol == 285) return entry_of(258, 0);
    const int number = symbol - 257, extra = number < 8 ? 0 : number / 4 - 1;
    return entry_of(3 + (number < 8 ? number : (4 + number % 4) << extra), extra);
}

template <int SYMBOLS, int TABLE_BITS>
struct Code {
    u16 table[1 << TABLE_BITS];  // By the stream's next bits. It has 0 where the code is longer than those.
    u16 entries[SYMBOLS];        // In the order of their codes.
    int counts[LONGEST_CODE + 1];
    int limits[LONGEST_CODE + 1];   // By length: the first code that is longer, filled up to 15 bits.
    int offsets[LONGEST_CODE + 1];  // By length: from a code to its place among the entries.

    __device__ u32 search(u32 bits, int shortest) const {
        const int code = __brev(bits) >> (32 - LONGEST_CODE);
        for (int length = shortest; length <= LONGEST_CODE; length++)
            if (code < limits[length]) return entries[offsets[length] + (code >> (LONGEST_CODE - length))];
        return entry_of(NO_SYMBOL, STOP) | 1;
    }

    __device__ u32 decode(u32 bits) const {
        const u32 entry = table[bits % (1 << TABLE_BITS)];
        return entry ? entry : search(bits, TABLE_BITS + 1);
    }

    // A thread for each length counts and sorts its symbols. It is false if there are more codes than bit strings.
    __device__ bool build(const byte* lengths, int count) {
        const int length = threadIdx.x;
        const bool has_length = length >= 1 && length <= LONGEST_CODE;
        if (has_length) {
            int found = 0;
#pragma unroll 8
            for (int symbol = 0; symbol < count; symbol++) found += lengths[symbol] == length;
            counts[length] = found;
        }
        __syncthreads();
        if (has_length) {
            int first = 0, place = 0;
            for (int shorter = 1; shorter < length; shorter++)
                first = 2 * (first + counts[shorter]), place += counts[shorter];
            limits[length] = (first + counts[length]) << (LONGEST_CODE - length), offsets[length] = place - first;
#pragma unroll 8
            for (int symbol = 0; symbol < count; symbol++)
                if (lengths[symbol] == length) entries[place++] = entry_of(symbol, 0) | length;
        }
        __syncthreads();
        if (limits[LONGEST_CODE] > 1 << LONGEST_CODE) return false;
        if (SYMBOLS == LITERAL_SYMBOLS) {
            const int used = offsets[LONGEST_CODE] + limits[LONGEST_CODE];
            for (int i = threadIdx.x; i < used; i += THREADS)
                entries[i] = literal_entry(value_of(entries[i])) | code_bits(entries[i]);
            __syncthreads();
        }
        for (int bits = threadIdx.x; bits < 1 << TABLE_BITS; bits += THREADS) {
            const u32 entry = search(bits, 1);
            table[bits] = code_bits(entry) <= TABLE_BITS ? entry : 0;
        }
        __syncthreads();
        return true;
    }
};

struct Codes {
    Code<LITERAL_SYMBOLS, LITERAL_TABLE_BITS> literals;
    Code<DISTANCE_SYMBOLS, 9> distances;  // While a header is read, this is the code of its lengths.
    byte lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS];
    int header_end;
};

// The 32 bits from bit `at` of a window of the stream.
__device__ inline u32 peek(const u32* window, u32 at) { return __funnelshift_r(window[at / 32], window[at / 32 + 1], at); }

__device__ inline u32 lowest(u32 bits, u32 count) { return bits & ((1u << count) - 1); }

// For one thread. It gives the bit after the last length, or -1.
__device__ inline int read_lengths(const u32* window, int at, int count, Codes& codes) {
    for (int i = 0, last = 0; i < count;) {
        const u32 bits = peek(window, at), entry = codes.distances.decode(bits), symbol = value_of(entry);
        at += code_bits(entry);
        if (symbol < 16) {
            codes.lengths[i++] = last = symbol;
            continue;
        }
        const int extra = symbol == 16 ? 2 : symbol == 17 ? 3 : 7;
        const int end = i + (symbol == 18 ? 11 : 3) + lowest(bits >> code_bits(entry), extra);
        if (symbol == NO_SYMBOL || end > count || (symbol == 16 && !i)) return -1;
        at += extra, last = symbol == 16 ? last : 0;
        while (i < end) codes.lengths[i++] = last;
    }
    return at;
}

// Where each symbol's length stands among those of a header's first code.
__device__ const byte HEADER_ORDER[LENGTH_SYMBOLS] = {3, 17, 15, 13, 11, 9, 7, 5, 4, 6, 8, 10, 12, 14, 16, 18, 0, 1, 2};
constexpr int MOST_HEADER_BITS = 17 + 3 * LENGTH_SYMBOLS + 14 * (LITERAL_SYMBOLS + DISTANCE_SYMBOLS);

// Each of these gives the bit after the header, or -1.
__device__ inline int read_dynamic_codes(const u32* window, int at, Codes& codes) {
    const u32 bits = peek(window, at);
    const int literals = 257 + (bits & 31), distances = 1 + (bits >> 5 & 31), listed = 4 + (bits >> 10 & 15);
    if (threadIdx.x < LENGTH_SYMBOLS) {
        const int place = HEADER_ORDER[threadIdx.x];
        codes.lengths[threadIdx.x] = place < listed ? peek(window, at + 14 + 3 * place) & 7 : 0;
    }
    __syncthreads();
    if (!codes.distances.build(codes.lengths, LENGTH_SYMBOLS)) return -1;
    if (threadIdx.x == 0) codes.header_end = read_lengths(window, at + 14 + 3 * listed, literals + distances, codes);
    __syncthreads();
    const int end = codes.header_end;
    const bool is_sound = end >= 0 && codes.literals.build(codes.lengths, literals) &&
                          codes.distances.build(codes.lengths + literals, distances);
    return is_sound ? end : -1;
}

__device__ inline int make_fixed_codes(int at, Codes& codes) {
    for (int i = threadIdx.x; i < LITERAL_SYMBOLS + DISTANCE_SYMBOLS; i += THREADS)
        codes.lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < LITERAL_SYMBOLS ? 8 : 5;
    __syncthreads();
    codes.literals.build(codes.lengths, LITERAL_SYMBOLS);
    codes.distances.build(codes.lengths + LITERAL_SYMBOLS, DISTANCE_SYMBOLS);
    return at;
}

// A literal has the length 1 and no distance. What stops a block has the length 0.
struct Token { u32 length, distance, value; };
constexpr int MOST_TOKEN_BITS = 2 * LONGEST_CODE + 5 + 13;

__device__ inline Token next_token(const u32* window, u32& at, const Codes& codes) {
    u32 bits = peek(window, at), entry = codes.literals.decode(bits);
    at += code_bits(entry);
    if (kind_of(entry) >= LITERAL) return {kind_of(entry) == LITERAL, 0, value_of(entry)};
    const u32 length = value_of(entry) + lowest(bits >> code_bits(entry), kind_of(entry));
    at += kind_of(entry);
    bits = peek(window, at), entry = codes.distances.decode(bits);
    const u32 symbol = value_of(entry), extra = symbol < 2 ? 0 : symbol / 2 - 1;
    if (symbol > 29) return {0, 0, NO_SYMBOL};
    at += code_bits(entry) + extra;
    const u32 nearest = symbol < 2 ? symbol : (2 + symbol % 2) << extra;
    return {length, 1 + nearest + lowest(bits >> code_bits(entry), extra), 0};
}
