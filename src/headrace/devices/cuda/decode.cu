// What decoding needs beside the codecs: plain pieces, the verdict on their work, and undoing Blosc's shuffles.
// The tables are those of pieces.py, with offsets turned into addresses.

using byte = unsigned char;

// Threads `first`, `first + step`, ... share one copy. Bytes moved: each is read once and written once.
__device__ void copy(const byte* from, byte* to, long long size, long long first, long long step) {
    const long long vectors = ((size_t)from | (size_t)to) % 16 ? 0 : size / 16;
    for (long long i = first; i < vectors; i += step) ((uint4*)to)[i] = ((const uint4*)from)[i];
    for (long long i = vectors * 16 + first; i < size; i += step) to[i] = from[i];
}

// blockIdx.x is the piece, and the blocks along y share it. A source shorter than its target repeats.
extern "C" __global__ void copy_pieces(const long long* table, long long rows) {
    const long long* piece = table + blockIdx.x;
    const byte* from = (const byte*)piece[0];
    byte* to = (byte*)piece[2 * rows];
    const long long period = piece[rows], size = piece[3 * rows];
    const long long first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
    if (period >= size) return copy(from, to, size, first, step);
    for (long long i = first; i < size; i += step) to[i] = from[i % period];
}

// A thread per piece. `failed` starts as all ones and ends as the lowest failed piece's offset in `base`.
extern "C" __global__ void check_pieces(const int* statuses, const long long* actual, const long long* targets,
                                        const long long* expected, long long count, const byte* base,
                                        unsigned long long* failed) {
    const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count && (statuses[i] != 0 || actual[i] != expected[i]))
        atomicMin(failed, (unsigned long long)(targets[i] - (long long)base));
}

template <typename Word>
__device__ void unshuffle_words(const byte* from, byte* to, unsigned elements, unsigned first, unsigned step) {
    for (unsigned i = first; i < elements; i += step) {
        Word word = 0;
        for (unsigned j = 0; j < sizeof(Word); j++) word |= (Word)from[j * elements + i] << 8 * j;
        ((Word*)to)[i] = word;
    }
}

__device__ void unshuffle_bytes(const byte* from, byte* to, unsigned elements, unsigned width, unsigned first,
                                unsigned step) {
    const unsigned word = (size_t)to % width ? 0 : width;
    if (word == 2) return unshuffle_words<unsigned short>(from, to, elements, first, step);
    if (word == 4) return unshuffle_words<unsigned>(from, to, elements, first, step);
    if (word == 8) return unshuffle_words<unsigned long long>(from, to, elements, first, step);
    for (unsigned i = first; i < elements; i += step)
        for (unsigned j = 0; j < width; j++) to[i * width + j] = from[j * elements + i];
}

// A thread takes eight elements, and for each of their bytes transposes an 8 by 8 matrix of bits.
__device__ void unshuffle_bits(const byte* from, byte* to, unsigned elements, unsigned width, unsigned first,
                               unsigned step) {
    const unsigned row = elements / 8;
    for (unsigned i = first; i < row; i += step)
        for (unsigned j = 0; j < width; j++) {
            unsigned long long x = 0, t;
            for (unsigned r = 0; r < 8; r++) x |= (unsigned long long)from[(8 * j + r) * row + i] << 8 * r;
            t = (x ^ x >> 7) & 0x00aa00aa00aa00aaull, x ^= t ^ t << 7;
            t = (x ^ x >> 14) & 0x0000cccc0000ccccull, x ^= t ^ t << 14;
            t = (x ^ x >> 28) & 0x00000000f0f0f0f0ull, x ^= t ^ t << 28;
            for (unsigned k = 0; k < 8; k++) to[(8 * i + k) * width + j] = x >> 8 * k;
        }
}

struct Shuffle { long long mode, width, block_bytes; };
constexpr int PLAIN = 0, BYTE_SHUFFLE = 1;

// blockIdx.x is the chunk. The blocks along y form teams, and a team takes one Blosc block at a time.
extern "C" __global__ void unshuffle(const byte* shuffled, byte* decoded, const Shuffle* shuffles,
                                     long long chunk_bytes) {
    const Shuffle own = shuffles[blockIdx.x];
    const long long block_bytes = own.mode == PLAIN ? chunk_bytes : own.block_bytes;
    const long long blocks = (chunk_bytes + block_bytes - 1) / block_bytes;
    const unsigned teams = min(blocks, (long long)gridDim.y), members = gridDim.y / teams;
    if (blockIdx.y >= teams * members) return;
    const unsigned first = blockIdx.y % members * blockDim.x + threadIdx.x, step = members * blockDim.x;
    for (long long b = blockIdx.y / members; b < blocks; b += teams) {
        const long long start = blockIdx.x * chunk_bytes + b * block_bytes;
        const long long size = min(block_bytes, chunk_bytes - b * block_bytes);
        const byte* from = shuffled + start;
        byte* to = decoded + start;
        unsigned elements = own.mode == PLAIN ? 0 : size / own.width;
        if (own.mode == BYTE_SHUFFLE) unshuffle_bytes(from, to, elements, own.width, first, step);
        else if (elements % 8 == 0) unshuffle_bits(from, to, elements, own.width, first, step);
        else elements = 0;  // Blosc leaves such a block as it is.
        const long long done = elements * own.width;
        copy(from + done, to + done, size - done, first, step);
    }
}
