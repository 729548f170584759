// From each frame's moments to its best rotation and RMSD. A thread takes a frame, and reads about 100 bytes
// for every 2,048 atoms.
//
// The rotation is Horn's: the unit quaternion that is the top eigenvector of a symmetric 4x4 matrix, so it is
// never a reflection. Jacobi's method finds it. Newton's method on the characteristic polynomial is quicker,
// but loses half its digits at the double root that collinear atoms give.

#ifndef REAL
#define REAL float
#endif

#include "moments.cuh"

constexpr int MOST_SWEEPS = 12;  // convergence is quadratic; five or six are usual

// Zeroes a[p][q] by a plane rotation, and applies the same rotation to the eigenvectors v.
__device__ __forceinline__ void jacobi_rotate(double (&a)[4][4], double (&v)[4][4], int p, int q) {
    if (a[p][q] == 0) return;
    const double theta = (a[q][q] - a[p][p]) / (2 * a[p][q]);
    const double t = copysign(1.0, theta) / (fabs(theta) + sqrt(theta * theta + 1));
    const double c = rsqrt(t * t + 1), s = t * c;
    a[p][p] -= t * a[p][q];
    a[q][q] += t * a[p][q];
    a[p][q] = a[q][p] = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        const double vp = v[k][p], vq = v[k][q];
        v[k][p] = c * vp - s * vq;
        v[k][q] = s * vp + c * vq;
        if (k == p || k == q) continue;
        const double ap = a[k][p], aq = a[k][q];
        a[k][p] = a[p][k] = c * ap - s * aq;
        a[k][q] = a[q][k] = s * ap + c * aq;
    }
}

__device__ __forceinline__ void top_eigenvector(double (&a)[4][4], double (&top)[4]) {
    double v[4][4] = {{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}};
    for (int sweep = 0; sweep < MOST_SWEEPS; ++sweep) {
        const double on = fabs(a[0][0]) + fabs(a[1][1]) + fabs(a[2][2]) + fabs(a[3][3]);
        const double off =
            fabs(a[0][1]) + fabs(a[0][2]) + fabs(a[0][3]) + fabs(a[1][2]) + fabs(a[1][3]) + fabs(a[2][3]);
        if (!(off > 1e-17 * on)) break;  // NaN stops too
#pragma unroll
        for (int p = 0; p < 3; ++p) {
#pragma unroll
            for (int q = p + 1; q < 4; ++q) jacobi_rotate(a, v, p, q);
        }
    }
    double largest = a[0][0];
#pragma unroll
    for (int column = 0; column < 4; ++column) {
        if (column > 0 && !(a[column][column] > largest)) continue;
        largest = a[column][column];
#pragma unroll
        for (int k = 0; k < 4; ++k) top[k] = v[k][column];
    }
}

// The rotation acts on row vectors: x @ rotation.
__device__ __forceinline__ void best_rotation(Moments<4>& fit, double (&rotation)[3][3]) {
    const double xx = fit.first(0, 1), xy = fit.first(0, 2), xz = fit.first(0, 3);
    const double yx = fit.first(1, 1), yy = fit.first(1, 2), yz = fit.first(1, 3);
    const double zx = fit.first(2, 1), zy = fit.first(2, 2), zz = fit.first(2, 3);
    double horn[4][4] = {
        {xx + yy + zz, yz - zy, zx - xz, xy - yx},
        {yz - zy, xx - yy - zz, xy + yx, zx + xz},
        {zx - xz, xy + yx, yy - xx - zz, yz + zy},
        {xy - yx, zx + xz, yz + zy, zz - xx - yy}};
    double q[4];
    top_eigenvector(horn, q);
    const double w = q[0], x = q[1], y = q[2], z = q[3], two = 2 / (w * w + x * x + y * y + z * z);
    rotation[0][0] = 1 - two * (y * y + z * z);
    rotation[0][1] = two * (x * y + w * z);
    rotation[0][2] = two * (x * z - w * y);
    rotation[1][0] = two * (x * y - w * z);
    rotation[1][1] = 1 - two * (x * x + z * z);
    rotation[1][2] = two * (y * z + w * x);
    rotation[2][0] = two * (x * z + w * y);
    rotation[2][1] = two * (y * z - w * x);
    rotation[2][2] = 1 - two * (x * x + y * y);
}

extern "C" __global__ void superpose(
    const REAL* positions, long long frames, long long stored_atoms, long long pivot,
    const double* fit_partials, long long fit_segments, const double* measure_partials, long long measure_segments,
    const double* reference_sums, double angstroms,
    double* centres, double* rotations, double* rmsd, unsigned long long* nan_frames) {
    const long long frame = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (frame >= frames) return;
    Moments<4> fit = add_segments<4>(fit_partials, frame, fit_segments);
    double rotation[3][3];
    best_rotation(fit, rotation);

    Moments<4> measure = add_segments<4>(measure_partials, frame, measure_segments);
    double mean_square = measure.second() + reference_sums[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const double centre = fit.first(axis, 0);
        centres[frame * 3 + axis] = centre + positions[(frame * stored_atoms + pivot) * 3 + axis];
        mean_square += centre * (centre - 2 * measure.first(axis, 0));
#pragma unroll
        for (int other = 0; other < 3; ++other) {
            const double covariance = measure.first(axis, other + 1) - centre * reference_sums[other];
            mean_square -= 2 * rotation[axis][other] * covariance;
            rotations[frame * 9 + axis * 3 + other] = rotation[axis][other];
        }
    }
    rmsd[frame] = root_or_nan(mean_square, nan_frames) * angstroms;
}
