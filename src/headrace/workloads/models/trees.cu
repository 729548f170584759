// Sums of decision trees. A thread takes one row through every tree, in order, so its sum is the CPU's to the bit.
//
// A block first copies its rows to shared memory, where any feature of a thread's row lies in that thread's bank.
// Nodes come through the L1 cache: neighbouring pixels mostly take the same path, and so share their loads. Each
// step waits for a load, so a thread walks AT_ONCE trees side by side. trees.py describes the nodes.

#ifndef VALUE  // of a stored feature; unsigned char where eight are packed in a byte
#define VALUE float
#endif
#ifndef PACKED
#define PACKED 0
#endif
#ifndef WIDE  // whether nodes have 16 bytes
#define WIDE 0
#endif
#ifndef FEATURE_BITS
#define FEATURE_BITS 8
#endif
#ifndef OUTPUTS  // sums that one launch keeps
#define OUTPUTS 2
#endif
#ifndef THREADS
#define THREADS 256
#endif
#ifndef AT_ONCE
#define AT_ONCE 4
#endif
#ifndef STAGED  // whether a block's rows fit in shared memory
#define STAGED 1
#endif

#if WIDE
struct __align__(16) Node {
    double threshold;
    unsigned long long link;
};
__device__ unsigned leaf_number(const Node& node) { return (unsigned)__double_as_longlong(node.threshold); }
#else
struct __align__(8) Node {
    float threshold;
    unsigned link;
};
__device__ unsigned leaf_number(const Node& node) { return __float_as_uint(node.threshold); }
#endif

struct Row {
    const VALUE* first;
    long long stride;

    __device__ VALUE column(unsigned number) const { return STAGED ? first[number * THREADS] : first[number * stride]; }

    __device__ VALUE feature(unsigned number) const {
#if PACKED
        return column(number >> 3) >> (number & 7) & 1;
#else
        return column(number);
#endif
    }
};

template <int COUNT>
__device__ void add_trees(const Row& row, const Node* __restrict__ nodes, const unsigned* __restrict__ roots,
                          const double* __restrict__ leaves, unsigned leaf_width, double (&sums)[OUTPUTS]) {
    unsigned place[COUNT];
    Node node[COUNT];
#pragma unroll
    for (int tree = 0; tree < COUNT; ++tree) {
        place[tree] = roots[tree];
        node[tree] = nodes[place[tree]];
    }
    for (bool moving = true; moving;) {
        moving = false;
#pragma unroll
        for (int tree = 0; tree < COUNT; ++tree) {
            const auto link = node[tree].link;
            const bool right = row.feature(link & ((1u << FEATURE_BITS) - 1)) > node[tree].threshold;
            if (link) {
                place[tree] += (unsigned)(link >> FEATURE_BITS) + right;
                node[tree] = nodes[place[tree]];
                moving = true;
            }
        }
    }
#pragma unroll
    for (int tree = 0; tree < COUNT; ++tree) {
        const double* leaf = leaves + (unsigned long long)leaf_number(node[tree]) * leaf_width;
#pragma unroll
        for (int output = 0; output < OUTPUTS; ++output) sums[output] += leaf[output];
    }
}

// `scores` is (OUTPUTS, rows). It holds the starting values, and gets NaN where a feature is not finite.
extern "C" __global__ void sum_trees(const VALUE* __restrict__ values, long long rows, long long columns,
                                     long long row_stride, long long column_stride, const Node* __restrict__ nodes,
                                     const unsigned* __restrict__ roots, long long trees,
                                     const double* __restrict__ leaves, long long leaf_width,
                                     double* __restrict__ scores) {
    extern __shared__ double shared[];
    const long long number = blockIdx.x * (long long)THREADS + threadIdx.x;
    if (number >= rows) return;

    const VALUE* stored = values + number * row_stride;
    VALUE* staged = (VALUE*)shared + threadIdx.x;
    bool is_whole = true;
    for (int column = 0; column < columns; ++column) {
        const VALUE value = stored[column * column_stride];
        if (STAGED) staged[column * THREADS] = value;
        is_whole &= value - value == 0;
    }

    double sums[OUTPUTS];
#pragma unroll
    for (int output = 0; output < OUTPUTS; ++output)
        sums[output] = is_whole ? scores[output * rows + number] : __longlong_as_double(0x7ff8000000000000ll);
    if (is_whole) {
        const Row row{STAGED ? staged : stored, column_stride};
        int tree = 0;
        for (; tree + AT_ONCE <= trees; tree += AT_ONCE)
            add_trees<AT_ONCE>(row, nodes, roots + tree, leaves, leaf_width, sums);
        for (; tree < trees; ++tree) add_trees<1>(row, nodes, roots + tree, leaves, leaf_width, sums);
    }
#pragma unroll
    for (int output = 0; output < OUTPUTS; ++output) scores[output * rows + number] = sums[output];
}
