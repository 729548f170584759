// Whether a mask's value lets a pixel count. `Mask.kernel_input` in masks.py sets the macros.

#ifndef MASK
#define MASK unsigned char
#endif
#ifndef KEPT
#define KEPT 0  // how many values `keep` lists; 0 where every value is kept
#endif
#ifndef UNKNOWN
#define UNKNOWN 0  // where KEPT is 0: how many missing values `keep` lists instead, which are dropped
#endif
#ifndef DROP_BITS
#define DROP_BITS 0ull
#endif

#define NOT_A_NUMBER __int_as_float(0x7fc00000)

template <class Integer>
__device__ inline bool is_clear(Integer flags) { return !((unsigned long long)flags & DROP_BITS); }
// A float that no integer holds, such as NaN, says nothing of its pixel, which is dropped.
__device__ inline bool is_clear(double flags) { return fabs(flags) < 0x1p63 && is_clear((long long)flags); }
__device__ inline bool is_clear(float flags) { return is_clear((double)flags); }

__device__ inline bool is_kept(MASK flags, const MASK* keep) {
    bool kept = KEPT == 0;
#pragma unroll
    for (int i = 0; i < KEPT; ++i) kept |= flags == __ldg(keep + i);
#pragma unroll
    for (int i = 0; i < UNKNOWN; ++i) kept &= flags != __ldg(keep + i);
    return kept && (DROP_BITS == 0 || is_clear(flags));
}
