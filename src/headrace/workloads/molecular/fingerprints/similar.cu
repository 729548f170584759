// Every pair of a query and a row whose score reaches a threshold.
//
// A warp takes a run of rows and 16 * QUERY_TILES queries. A pair is ruled out by two multiplications, and the
// few that remain are scored as on the CPU. They are appended in no order. `total` counts on when the lists are
// full, so that the host can ask again with enough room.

#include "bits.cuh"

constexpr int RATIO_BITS = 12;
static_assert(4 * ROW_TILES * QUERY_TILES <= 32, "a lane's pairs have a bit each in one word");

// A score of t needs common >= both * t / (1 + t). `least_ratio` is that share, rounded down, in 1 / 4096.
extern "C" __global__ void __launch_bounds__(128)
find_similar(const unsigned char* bytes, i64 row_count, i64 first_row, i64 run_rows, const uint4* queries,
             const int* query_bits, i64 query_count, double threshold, i64 least_ratio, i64 earlier_only,
             i64 row_key_bits, i64 room, u64* total, i64* keys, double* scores) {
    const i64 warp = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / 32;
    const i64 warps_per_run = (query_count + 16 * QUERY_TILES - 1) / (16 * QUERY_TILES);
    const i64 begin = warp / warps_per_run * run_rows, end = min(begin + run_rows, row_count);
    const i64 warp_query = warp % warps_per_run * 16 * QUERY_TILES;
    if (begin >= row_count || (earlier_only && warp_query >= first_row + end)) return;

    const Rows rows(bytes, row_count);
    const int first_query = warp_query + threadIdx.x % 32 / 4, ratio = least_ratio;
    const uint4* own_queries[QUERY_TILES][2];
    int own_bits[2 * QUERY_TILES];
#pragma unroll
    for (int q = 0; q < 2 * QUERY_TILES; q++) {
        const i64 query = min((i64)first_query + 8 * q, query_count - 1);
        own_queries[q / 2][q % 2] = queries + query * QUADS;
        own_bits[q] = query_bits[query];
    }

    for (i64 first = begin; first < end; first += 8 * ROW_TILES) {
        Counts counts = {};
        count_bits(counts, own_queries, rows, first);
        unsigned may_pass = 0;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
#pragma unroll
            for (int q = 0; q < 2 * QUERY_TILES; q++) {
                const Product common = counts.common[q / 2][i / 2][q % 2 * 2 + i % 2];
                const Product both = own_bits[q] + counts.row_bits[i / 2][i % 2];
                may_pass |= (unsigned)(common << RATIO_BITS >= ratio * both) << (i * 2 * QUERY_TILES + q);
            }
        }
        // These are counted again, since picking their counts out of the registers would slow the loop above.
        for (; may_pass; may_pass &= may_pass - 1) {
            const int i = (__ffs(may_pass) - 1) / (2 * QUERY_TILES), q = (__ffs(may_pass) - 1) % (2 * QUERY_TILES);
            const i64 row = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, query = first_query + 8 * q;
            if (row >= end || query >= query_count || (earlier_only && query >= first_row + row)) continue;
            int common = 0, both = query_bits[query];
#pragma unroll 2
            for (int quad = 0; quad < QUADS; quad++) {
                const uint4 bits = rows.quad(row, quad);
                common += bits_shared(bits, aligned_quad(queries + query * QUADS, quad));
                both += bits_shared(bits, bits);
            }
            const double score = score_of(common, both, threshold);
            if (score < 0) continue;
            const u64 place = atomicAdd(total, 1ull);
            if (place < room) keys[place] = (query << row_key_bits) + first_row + row, scores[place] = score;
        }
    }
}
