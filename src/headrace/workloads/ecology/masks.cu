// A copy of some values, with NaN where the mask drops them. A thread takes one value.

#include "masks.cuh"

#ifndef VALUE
#define VALUE float
#endif

extern "C" __global__ void masked(const VALUE* __restrict__ values, const MASK* __restrict__ mask,
                                  const MASK* __restrict__ keep, VALUE* __restrict__ out, long long count) {
    const long long place = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (place < count) out[place] = is_kept(mask[place], keep) ? values[place] : (VALUE)NOT_A_NUMBER;
}
