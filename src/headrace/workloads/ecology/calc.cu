// A formula, in float64. A thread takes one place of all its variables, and writes one value.
//
// `Formula.in_cuda` writes STATEMENTS from the functions below, which follow formulas/operations.py.

#ifndef VARIABLES
#define VARIABLES const float* __restrict__ v0
#endif
#ifndef STATEMENTS
#define STATEMENTS result = formula::add_of(v0[place], 1);
#endif
#ifndef RESULT
#define RESULT float
#endif

namespace formula {

#define OPERATION __device__ inline double

OPERATION missing() { return __longlong_as_double(0x7ff8000000000000ll); }
OPERATION passing_nan(double a, double b, double result) { return a != a || b != b ? missing() : result; }

// These never fuse with one another, so that the CPU and the GPU round alike.
OPERATION add_of(double a, double b) { return __dadd_rn(a, b); }
OPERATION subtract_of(double a, double b) { return __dadd_rn(a, -b); }
OPERATION multiply_of(double a, double b) { return __dmul_rn(a, b); }
OPERATION divide_of(double a, double b) { return b == 0 ? missing() : a / b; }
OPERATION negative_of(double a) { return -a; }
OPERATION power_of(double a, double b) {
    return a == 0 && b < 0 ? missing() : passing_nan(a, b, b == 2 ? __dmul_rn(a, a) : pow(a, b));
}

// The remainder has the sign of the divisor, as in NumPy.
OPERATION remainder_of(double a, double b) {
    const double rest = fmod(a, b);
    return rest == 0 ? copysign(0.0, b) : (b < 0) != (rest < 0) ? rest + b : rest;
}

OPERATION floor_divide_of(double a, double b) {
    const double rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (b < 0) != (rest < 0));
    return quotient == 0 ? copysign(0.0, a / b) : floor(quotient) + (quotient - floor(quotient) > 0.5);
}

OPERATION less_of(double a, double b) { return passing_nan(a, b, a < b); }
OPERATION less_equal_of(double a, double b) { return passing_nan(a, b, a <= b); }
OPERATION greater_of(double a, double b) { return passing_nan(a, b, a > b); }
OPERATION greater_equal_of(double a, double b) { return passing_nan(a, b, a >= b); }
OPERATION equal_of(double a, double b) { return passing_nan(a, b, a == b); }
OPERATION not_equal_of(double a, double b) { return passing_nan(a, b, a != b); }
OPERATION logical_and_of(double a, double b) { return passing_nan(a, b, a != 0 && b != 0); }
OPERATION logical_or_of(double a, double b) { return passing_nan(a, b, a != 0 || b != 0); }
OPERATION logical_not_of(double a) { return passing_nan(a, a, a == 0); }

using Bits = long long;
__device__ inline bool is_whole(double a) { return fabs(a) < 0x1p53 && a == trunc(a); }
__device__ inline bool are_whole(double a, double b) { return is_whole(a) && is_whole(b); }
__device__ inline bool is_a_shift(double a, double b) { return are_whole(a, b) && b >= 0 && b < 64; }

OPERATION bitwise_and_of(double a, double b) { return are_whole(a, b) ? (double)((Bits)a & (Bits)b) : missing(); }
OPERATION bitwise_or_of(double a, double b) { return are_whole(a, b) ? (double)((Bits)a | (Bits)b) : missing(); }
OPERATION bitwise_xor_of(double a, double b) { return are_whole(a, b) ? (double)((Bits)a ^ (Bits)b) : missing(); }
OPERATION invert_of(double a) { return is_whole(a) ? -1 - a : missing(); }
OPERATION left_shift_of(double a, double b) { return is_a_shift(a, b) ? ldexp((double)(Bits)a, (int)b) : missing(); }
OPERATION right_shift_of(double a, double b) { return is_a_shift(a, b) ? (double)((Bits)a >> (int)b) : missing(); }

OPERATION where_of(double condition, double a, double b) { return passing_nan(condition, 0, condition != 0 ? a : b); }
OPERATION minimum_of(double a, double b) { return passing_nan(a, b, a < b ? a : b); }
OPERATION maximum_of(double a, double b) { return passing_nan(a, b, a > b ? a : b); }
OPERATION clip_of(double a, double low, double high) { return minimum_of(maximum_of(a, low), high); }
OPERATION hypot_of(double a, double b) { return passing_nan(a, b, hypot(a, b)); }
OPERATION sign_of(double a) { return passing_nan(a, a, (a > 0) - (a < 0)); }
OPERATION deg2rad_of(double a) { return __dmul_rn(a, 3.141592653589793 / 180); }
OPERATION rad2deg_of(double a) { return __dmul_rn(a, 180 / 3.141592653589793); }
OPERATION isnan_of(double a) { return a != a; }
OPERATION isfinite_of(double a) { return fabs(a) <= 0x1.fffffffffffffp1023; }

}  // namespace formula

extern "C" __global__ void calc(VARIABLES, RESULT* __restrict__ out, long long count) {
    const long long place = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= count) return;
    double result;
    STATEMENTS
    out[place] = (RESULT)result;
}
