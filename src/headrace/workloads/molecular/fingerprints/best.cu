// The best k rows of a batch for each query, without the matrix of scores.
//
// Rows are cut into runs of equal length. The best k rows lie in the k runs whose own best rows rank highest,
// so the search is: best_of_runs, keep_best, score_runs, keep_best. Its time does not depend on the order of
// the rows, and no block waits for another.
//
//   best_of_runs  A warp takes one run and 16 * QUERY_TILES queries, and keeps only each query's best score.
//                 Neighbouring warps share a run, so the batch crosses the memory bus once.
//   keep_best     A block takes one query's list and keeps its k best entries, in their old order. Position
//                 therefore always stands for row, and breaks ties.
//   score_runs    Four lanes take one row of a kept run and score it against that run's query.

#include "bits.cuh"

#ifndef KEY_BITS  // enough that different scores get different keys; a multiple of 8
#define KEY_BITS 24
#endif

// The score rises with common / both, so pairs are compared without dividing.
struct Best {
    int common = 0, both = 1;

    __device__ __forceinline__ void offer(int other_common, int other_both) {
        if ((Product)other_common * both > (Product)common * other_both) common = other_common, both = other_both;
    }
};

// Writes best_scores (query_count, run_count). run_rows is a multiple of 8 * ROW_TILES.
extern "C" __global__ void __launch_bounds__(128)
best_of_runs(const unsigned char* bytes, i64 row_count, i64 run_rows, i64 run_count, const uint4* queries,
             const int* query_bits, i64 query_count, double threshold, double* best_scores) {
    const i64 warp = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / 32;
    const i64 warps_per_run = (query_count + 16 * QUERY_TILES - 1) / (16 * QUERY_TILES);
    const i64 run = warp / warps_per_run;
    const int first_query = warp % warps_per_run * 16 * QUERY_TILES + threadIdx.x % 32 / 4;
    if (run >= run_count) return;

    const Rows rows(bytes, row_count);
    const uint4* own_queries[QUERY_TILES][2];
    int own_bits[2 * QUERY_TILES];
    Best best[2 * QUERY_TILES];
#pragma unroll
    for (int q = 0; q < 2 * QUERY_TILES; q++) {
        const i64 query = min((i64)first_query + 8 * q, query_count - 1);
        own_queries[q / 2][q % 2] = queries + query * QUADS;
        own_bits[q] = query_bits[query];
    }

    const i64 end = min((run + 1) * run_rows, row_count);
    for (i64 first = run * run_rows; first < end; first += 8 * ROW_TILES) {
        Counts counts = {};
        count_bits(counts, own_queries, rows, first);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
#pragma unroll
            for (int q = 0; q < 2 * QUERY_TILES; q++)
                best[q].offer(counts.common[q / 2][i / 2][q % 2 * 2 + i % 2],
                              own_bits[q] + counts.row_bits[i / 2][i % 2]);
        }
    }

#pragma unroll
    for (int q = 0; q < 2 * QUERY_TILES; q++) {
        for (int lanes = 1; lanes < 4; lanes *= 2)
            best[q].offer(__shfl_xor_sync(WARP, best[q].common, lanes), __shfl_xor_sync(WARP, best[q].both, lanes));
        const i64 query = first_query + 8 * q;
        if (threadIdx.x % 4 == 0 && query < query_count)
            best_scores[query * run_count + run] = score_of(best[q].common, best[q].both, threshold);
    }
}

// Writes scores (query_count, kept, run_rows) for the runs (query_count, kept). An empty place's run is -1.
// The grid has exactly four threads for each score.
extern "C" __global__ void score_runs(const unsigned char* bytes, i64 row_count, i64 run_rows, const i64* runs,
                                      i64 kept, const uint4* queries, const int* query_bits, double threshold,
                                      double* scores) {
    const i64 place = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / 4;
    const i64 entry = place / run_rows, query = entry / kept;
    const i64 row = runs[entry] * run_rows + place % run_rows;
    const bool real = row >= 0 && row < row_count;
    int common = 0, row_bits = 0;
    if (real) {
        const Rows rows(bytes, row_count);
#pragma unroll 4
        for (int quad = threadIdx.x % 4; quad < QUADS; quad += 4) {
            const uint4 bits = rows.quad(row, quad);
            common += bits_shared(bits, aligned_quad(queries + query * QUADS, quad));
            row_bits += bits_shared(bits, bits);
        }
    }
    for (int lanes = 1; lanes < 4; lanes *= 2) {
        common += __shfl_xor_sync(WARP, common, lanes);
        row_bits += __shfl_xor_sync(WARP, row_bits, lanes);
    }
    if (threadIdx.x % 4 == 0) scores[place] = real ? score_of(common, row_bits + query_bits[query], threshold) : EMPTY;
}

// Keys rank as scores do. An empty place has key 0.
__device__ __forceinline__ u64 key_of(double score) {
    return score < 0 ? 0 : 1 + (u64)(score * (double)((1ull << KEY_BITS) - 2));
}

// The best k entries are those above `key` and the first `ties` that equal it.
struct Cut {
    u64 key;
    unsigned ties;
};

// A radix selection, a byte of the key at a time. The block has at least 256 threads.
__device__ Cut find_cut(const double* scores, i64 count, unsigned k) {
    __shared__ unsigned bins[256];
    __shared__ Cut found;
    Cut cut = {0, k};
    for (int shift = KEY_BITS - 8; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256) bins[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (i64 i = threadIdx.x; i < count; i += blockDim.x) {
            const u64 leading = key_of(__ldg(scores + i)) >> shift;
            if (leading >> 8 == cut.key) atomicAdd(&bins[leading & 255], 1);
        }
        __syncthreads();
        if (threadIdx.x < 256) {
            unsigned above = 0;
#pragma unroll 16
            for (int bin = 0; bin < 256; bin++) above += bin > threadIdx.x ? bins[bin] : 0;
            if (above < cut.ties && cut.ties <= above + bins[threadIdx.x])
                found = {cut.key << 8 | threadIdx.x, cut.ties - above};
        }
        __syncthreads();
        cut = found;
    }
    return cut;
}

// Cuts scores (queries, count) down to kept_scores and kept_places (queries, k), where k <= count. A place is a
// position in the list or, where the list came from score_runs and its `runs` are given, a row of the store.
extern "C" __global__ void __launch_bounds__(1024)
keep_best(const double* scores, i64 count, i64 k, const i64* runs, i64 run_rows, i64 first_row,
          double* kept_scores, i64* kept_places) {
    const i64 query = blockIdx.x;
    scores += query * count;
    const Cut cut = find_cut(scores, count, k);

    // Each warp takes a stretch of the list. What the earlier stretches keep says where its own entries go.
    __shared__ unsigned warp_above[32], warp_ties[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const i64 stretch = (count + blockDim.x - 1) / blockDim.x * 32;
    const i64 begin = warp * stretch, end = min(begin + stretch, count);
    unsigned above = 0, ties = 0;
#pragma unroll 4
    for (i64 i = begin + lane; i < end; i += 32) {
        const u64 key = key_of(__ldg(scores + i));
        above += key > cut.key, ties += key == cut.key;
    }
    for (int lanes = 1; lanes < 32; lanes *= 2)
        above += __shfl_xor_sync(WARP, above, lanes), ties += __shfl_xor_sync(WARP, ties, lanes);
    if (lane == 0) warp_above[warp] = above, warp_ties[warp] = ties;
    __syncthreads();
    if (above + ties == 0) return;
    above = ties = 0;
    for (int earlier = 0; earlier < warp; earlier++) above += warp_above[earlier], ties += warp_ties[earlier];

    const unsigned lanes_before = (1u << lane) - 1;
    for (i64 i = begin + lane; i - lane < end; i += 32) {
        const double score = i < end ? scores[i] : EMPTY;
        const bool is_above = key_of(score) > cut.key, is_tie = i < end && key_of(score) == cut.key;
        const unsigned lanes_above = __ballot_sync(WARP, is_above), lanes_tied = __ballot_sync(WARP, is_tie);
        const unsigned ties_before = ties + __popc(lanes_tied & lanes_before);
        if (is_above || (is_tie && ties_before < cut.ties)) {
            const i64 slot = query * k + above + __popc(lanes_above & lanes_before) + min(ties_before, cut.ties);
            const i64 place = runs ? first_row + runs[(query * count + i) / run_rows] * run_rows + i % run_rows : i;
            kept_scores[slot] = score;
            kept_places[slot] = score < 0 ? -1 : place;
        }
        above += __popc(lanes_above), ties += __popc(lanes_tied);
    }
}
