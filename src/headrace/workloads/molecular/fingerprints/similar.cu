// Every pair of a query and a row whose score reaches a threshold.
//
// A warp takes a run of rows and 16 * QUERY_TILES queries. A pair is ruled out by two multiplications, and the
// few that remain are scored as on the CPU. They are appended in no order. `total` counts on when the lists are
// full, so that the host can ask again with enough room.

#include "bits.cuh"

constexpr int RATIO_BITS = 12;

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
        bool any_may_pass = false;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
#pragma unroll
            for (int q = 0; q < 2 * QUERY_TILES; q++) {
                const Product common = counts.common[q / 2][i / 2][q % 2 * 2 + i % 2];
                any_may_pass |= common << RATIO_BITS >= (Product)ratio * (own_bits[q] + counts.row_bits[i / 2][i % 2]);
            }
        }
        if (!any_may_pass) continue;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
#pragma unroll
            for (int q = 0; q < 2 * QUERY_TILES; q++) {
                const int common = counts.common[q / 2][i / 2][q % 2 * 2 + i % 2];
                const int both = own_bits[q] + counts.row_bits[i / 2][i % 2];
                if ((Product)common << RATIO_BITS < (Product)ratio * both) continue;
                const i64 row = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, query = first_query + 8 * q;
                if (row >= end || query >= query_count || (earlier_only && query >= first_row + row)) continue;
                const double score = score_of(common, both, threshold);
                if (score < 0) continue;
                const u64 place = atomicAdd(total, 1ull);
                if (place < room) keys[place] = (query << row_key_bits) + first_row + row, scores[place] = score;
            }
        }
    }
}
