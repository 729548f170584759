// Counting the bits that a tile of queries shares with a tile of rows.
//
// A quad is 16 bytes of a fingerprint. Queries are padded with zeros to whole quads; rows are not.

#ifndef ROW_BYTES
#define ROW_BYTES 256
#endif
#ifndef ALIGNED  // whether every row starts on a multiple of 16 bytes
#define ALIGNED 1
#endif
#ifndef QUERY_TILES
#define QUERY_TILES 4
#endif
#ifndef ROW_TILES
#define ROW_TILES 2
#endif
#ifndef TENSOR_CORES  // 0 takes the popcount path on a card that has them
#define TENSOR_CORES 1
#endif

typedef long long i64;
typedef unsigned long long u64;
#if ROW_BYTES < 4096
typedef int Product;  // holds (bits in common) x (bits of both)
#else
typedef i64 Product;
#endif

constexpr int QUADS = (ROW_BYTES + 15) / 16;
constexpr unsigned WARP = 0xffffffffu;
#define EMPTY __longlong_as_double(0xfff0000000000000ull)

__device__ __forceinline__ uint4 aligned_quad(const uint4* quads, int index) {
    return index < QUADS ? __ldg(quads + index) : make_uint4(0, 0, 0, 0);
}

// The batch. Unaligned rows are read as aligned words; where the batch ends inside one, `tail` stands for it.
struct Rows {
    const unsigned char* bytes;
    i64 count;
    const unsigned char* words_end;
    unsigned tail = 0;

    __device__ __forceinline__ Rows(const unsigned char* bytes, i64 count) : bytes(bytes), count(count) {
        const unsigned char* end = bytes + count * ROW_BYTES;
        const int tail_bytes = ALIGNED ? 0 : (u64)end & 3;
        words_end = end - tail_bytes;
        for (int i = 0; i < tail_bytes; i++) tail |= (unsigned)words_end[i] << 8 * i;
    }

    // Zeros beyond the row's end. Rows past the batch's end repeat the last, which changes no run's best score.
    __device__ __forceinline__ uint4 quad(i64 row, int index) const {
        const unsigned char* start = bytes + min(row, count - 1) * ROW_BYTES;
#if ALIGNED
        return aligned_quad((const uint4*)start, index);
#else
        const int left = ROW_BYTES - 16 * index, skew = (u64)start & 3;
        const unsigned* words = (const unsigned*)(start - skew) + 4 * index;
        unsigned w[5];
#pragma unroll
        for (int i = 0; i < 5; i++) w[i] = words + i < (const unsigned*)words_end ? __ldg(words + i) : tail;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const unsigned own_bits = __funnelshift_lc(~0u, 0, 8 * max(left - 4 * i, 0));
            w[i] = __funnelshift_r(w[i], w[i + 1], 8 * skew) & own_bits;
        }
        return make_uint4(w[0], w[1], w[2], w[3]);
#endif
    }
};

__device__ __forceinline__ int bits_shared(uint4 a, uint4 b) {
    return __popc(a.x & b.x) + __popc(a.y & b.y) + __popc(a.z & b.z) + __popc(a.w & b.w);
}

// `both` is the sum of the two bit counts. The division is the CPU's, so the scores are too.
__device__ __forceinline__ double score_of(int common, int both, double threshold) {
    const double score = (double)common / max(both - common, 1);
    return score >= threshold ? score : EMPTY;
}

// A tile is 16 queries by 8 rows. Lane 4g + t holds, as mma lays them out, the counts of queries g and g + 8
// (index / 2) against rows 2t and 2t + 1 (index % 2).
struct Counts {
    int common[QUERY_TILES][ROW_TILES][4];
    int row_bits[ROW_TILES][4];
};

// The one-bit mma is an instruction on Ampere, Ada and Hopper. PTX accepts it for Blackwell too, but there each
// one compiles to a call of a routine that widens the bits and multiplies bytes.
#if TENSOR_CORES && __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 1000

__device__ __forceinline__ void mma(int (&c)[4], uint2 upper, uint2 lower, uint2 row) {
    asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(row.x), "r"(row.y));
}

// A count does not depend on the order of the bits, so each lane feeds mma the quad that it loaded.
__device__ __forceinline__ void add_tile(int (&c)[4], uint4 upper, uint4 lower, uint4 row) {
    mma(c, {upper.x, upper.y}, {lower.x, lower.y}, {row.x, row.y});
    mma(c, {upper.z, upper.w}, {lower.z, lower.w}, {row.z, row.w});
}

__device__ __forceinline__ void count_bits(Counts& counts, const uint4* (&queries)[QUERY_TILES][2],
                                           const Rows& rows, i64 first) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const uint4 ones = make_uint4(~0u, ~0u, ~0u, ~0u);
#pragma unroll 4
    for (int step = 0; step < QUADS; step += 4) {
        uint4 row[ROW_TILES];
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) row[r] = rows.quad(first + 8 * r + g, step + t);
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) add_tile(counts.row_bits[r], ones, ones, row[r]);
#pragma unroll
        for (int q = 0; q < QUERY_TILES; q++) {
            const uint4 upper = aligned_quad(queries[q][0], step + t), lower = aligned_quad(queries[q][1], step + t);
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++) add_tile(counts.common[q][r], upper, lower, row[r]);
        }
    }
}

#else

__device__ __forceinline__ void count_bits(Counts& counts, const uint4* (&queries)[QUERY_TILES][2],
                                           const Rows& rows, i64 first) {
    const int t = threadIdx.x % 4;
#pragma unroll 1
    for (int quad = 0; quad < QUADS; quad++) {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
            const int r = i / 2, side = i % 2;
            const uint4 row = rows.quad(first + 8 * r + 2 * t + side, quad);
            counts.row_bits[r][side] += bits_shared(row, row);
#pragma unroll
            for (int q = 0; q < 2 * QUERY_TILES; q++)
                counts.common[q / 2][r][q % 2 * 2 + side] += bits_shared(aligned_quad(queries[q / 2][q % 2], quad), row);
        }
    }
}

#endif
