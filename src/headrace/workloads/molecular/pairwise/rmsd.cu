// The RMSD of some frames from all frames, after superposing each pair, in float64.
//
// A block takes 32 by 32 pairs, and goes through the atoms 16 at a time in shared memory. A thread sums the nine
// products of each of 2 by 2 pairs, so twelve loads feed 36 multiplications. Nothing but the answer is written.
//
// The best overlap is the largest root of a quartic whose coefficients are invariants of those nine sums
// (Theobald, 2005). Newton's method reaches it from above. No rotation is needed.

#ifndef BITS  // write one bit for each pair, set where it is under the cutoff, in place of a float
#define BITS 0
#endif

typedef long long i64;

constexpr int SIDE = 32, HALF = SIDE / 2, TILE_ATOMS = 16;
constexpr int MOST_STEPS = 60;
constexpr double ROUNDING = 2e-15;  // of the quartic's value, as a share of its leading term

__device__ __forceinline__ void exchange_if(bool wanted, double& a, double& b) {
    const double kept = a;
    a = wanted ? b : a, b = wanted ? kept : b;
}

__device__ __forceinline__ double best_overlap(const double (&m)[3][3], double bound) {
    double norm = 0, gram_norm = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
#pragma unroll
        for (int j = i; j < 3; ++j) {
            const double gram = m[i][0] * m[j][0] + m[i][1] * m[j][1] + m[i][2] * m[j][2];
            norm += i == j ? gram : 0;
            gram_norm += (i == j ? 1 : 2) * gram * gram;
        }
    }
    const double determinant = m[0][0] * (m[1][1] * m[2][2] - m[1][2] * m[2][1]) -
                               m[0][1] * (m[1][0] * m[2][2] - m[1][2] * m[2][0]) +
                               m[0][2] * (m[1][0] * m[2][1] - m[1][1] * m[2][0]);
    const double c2 = -2 * norm, c1 = -8 * determinant, c0 = 2 * gram_norm - norm * norm;
    double root = bound * bound > 3 * norm ? sqrt(3 * norm) : bound;
    for (int step = 0; step < MOST_STEPS; ++step) {
        const double square = root * root, value = ((square + c2) * root + c1) * root + c0;
        if (!(value > ROUNDING * square * square)) break;
        root -= value / ((4 * square + 2 * c2) * root + c1);
    }
    return root;
}

// `centred` is (3, atoms, frames), and `squares` has each frame's sum of squares. A row of `out` has `width` entries.
extern "C" __global__ void __launch_bounds__(HALF * HALF, 2) compare_frames(
    const double* __restrict__ centred, const double* __restrict__ squares, i64 atoms, i64 frames, i64 first_row,
    i64 rows, double cutoff, i64 width, void* out) {
    __shared__ double own[3][TILE_ATOMS][SIDE], others[3][TILE_ATOMS][SIDE];
    const i64 row_tiles = (rows + SIDE - 1) / SIDE;
    const i64 top = first_row + blockIdx.x % row_tiles * SIDE, left = blockIdx.x / row_tiles * SIDE;
    const int x = threadIdx.x % HALF, y = threadIdx.x / HALF, lane = threadIdx.x % SIDE;

    double sums[2][2][3][3] = {};
    for (i64 first_atom = 0; first_atom < atoms; first_atom += TILE_ATOMS) {
        __syncthreads();
#pragma unroll
        for (int line = threadIdx.x / SIDE; line < 3 * TILE_ATOMS; line += HALF * HALF / SIDE) {
            const int axis = line / TILE_ATOMS, atom = line % TILE_ATOMS;
            const bool is_real = first_atom + atom < atoms;
            const double* values = centred + (axis * atoms + first_atom + atom) * frames;
            own[axis][atom][lane] = is_real ? values[min(top + lane, frames - 1)] : 0;
            others[axis][atom][lane] = is_real ? values[min(left + lane, frames - 1)] : 0;
        }
        __syncthreads();
#pragma unroll 4
        for (int atom = 0; atom < TILE_ATOMS; ++atom) {
#pragma unroll
            for (int i = 0; i < 6; ++i) {
#pragma unroll
                for (int j = 0; j < 6; ++j) {
                    sums[i / 3][j / 3][i % 3][j % 3] +=
                        own[i % 3][atom][y + i / 3 * HALF] * others[j % 3][atom][x + j / 3 * HALF];
                }
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const i64 row = top + y + i * HALF;
        unsigned word = 0;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const i64 column = left + x + j * HALF;
            double(&m)[3][3] = sums[i][j];
            // Both orders of a pair then do the same arithmetic, so the matrix is symmetric to the bit.
            exchange_if(row > column, m[0][1], m[1][0]);
            exchange_if(row > column, m[0][2], m[2][0]);
            exchange_if(row > column, m[1][2], m[2][1]);
            const double bound = (squares[min(row, frames - 1)] + squares[min(column, frames - 1)]) / 2;
            const double mean_square = 2 * (bound - (row == column ? bound : best_overlap(m, bound))) / atoms;
            const double rmsd = sqrt(mean_square < 0 ? 0 : mean_square);
#if BITS
            const unsigned near = __ballot_sync(0xffffffffu, column < frames && rmsd < cutoff);
            word |= (near >> y % 2 * HALF & 0xffff) << j * HALF;
#else
            if (row < first_row + rows && column < frames) ((float*)out)[(row - first_row) * width + column] = rmsd;
#endif
        }
        if (BITS && x == 0 && row < first_row + rows) ((unsigned*)out)[(row - first_row) * width + left / SIDE] = word;
    }
}
