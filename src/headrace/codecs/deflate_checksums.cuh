// The checksums of decoded pieces. In each kernel a thread block takes one piece. deflate.py has the references.

// The last four bytes of this block's piece, as a little-endian number.
__device__ inline unsigned stored_checksum(const byte** sources, const long long* source_bytes) {
    const byte* last = sources[blockIdx.x] + source_bytes[blockIdx.x] - CHECKSUM_BYTES;
    return last[0] | last[1] << 8 | last[2] << 16 | (unsigned)last[3] << 24;
}

// RFC 1950. Of n bytes, the first sum is 1 plus each byte, and the second n plus byte i times n - i.
extern "C" __global__ void check_adler32(const byte** sources, const long long* source_bytes, const byte** targets,
                                         const long long* target_bytes, int* statuses) {
    constexpr unsigned PRIME = 65521;
    __shared__ unsigned sums[2];
    const byte* __restrict__ data = targets[blockIdx.x];
    const unsigned size = target_bytes[blockIdx.x];
    if (threadIdx.x == 0) sums[0] = 1, sums[1] = size % PRIME;
    __syncthreads();
    unsigned long long plain = 0, weighted = 0;
    const unsigned in_groups = (size_t)data % 16 ? 0 : size / 16 * 16;  // Loads of 16 bytes must be aligned.
#pragma unroll 4
    for (unsigned at = 16 * threadIdx.x; at < in_groups; at += 16 * blockDim.x) {
        const uint4 loaded = *(const uint4*)(data + at);
        const unsigned words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        unsigned sum = 0, by_place = 0;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const unsigned value = words[i / 4] >> i % 4 * 8 & 255;
            sum += value, by_place += i * value;
        }
        plain += sum, weighted += (unsigned long long)(size - at) * sum - by_place;
    }
#pragma unroll 8
    for (unsigned i = in_groups + threadIdx.x; i < size; i += blockDim.x)
        plain += data[i], weighted += (unsigned long long)(size - i) * data[i];
    atomicAdd(sums, plain % PRIME), atomicAdd(sums + 1, weighted % PRIME);
    __syncthreads();
    const unsigned stored = __byte_perm(stored_checksum(sources, source_bytes), 0, 0x0123);
    if (threadIdx.x == 0 && (sums[1] % PRIME << 16 | sums[0] % PRIME) != stored) statuses[blockIdx.x] = 1;
}

// Polynomials over GF(2), modulo that of CRC-32. The highest bit is the constant term.
__device__ unsigned times_x(unsigned a) { return a >> 1 ^ (a & 1 ? 0xedb88320 : 0); }

__device__ unsigned product(unsigned a, unsigned b) {
    unsigned sum = 0;
    for (; a; a <<= 1, b = times_x(b)) sum ^= a >> 31 ? b : 0;
    return sum;
}

// RFC 1952. A CRC is linear: each thread takes a stretch, and multiplies its remainder by x^8 for each later byte.
extern "C" __global__ void check_crc32(const byte** sources, const long long* source_bytes, const byte** targets,
                                       const long long* target_bytes, int* statuses) {
    __shared__ unsigned table[256], total;
    for (unsigned i = threadIdx.x; i < 256; i += blockDim.x) {
        unsigned entry = i;
        for (int bit = 0; bit < 8; bit++) entry = times_x(entry);
        table[i] = entry;
    }
    if (threadIdx.x == 0) total = ~0u;
    __syncthreads();
    const byte* data = targets[blockIdx.x];
    const unsigned size = target_bytes[blockIdx.x], stretch = (size / blockDim.x / 16 + 1) * 16;
    const unsigned end = min(size, (threadIdx.x + 1) * stretch);
    unsigned crc = threadIdx.x == 0 ? ~0u : 0, at = threadIdx.x * stretch;
    for (; (size_t)data % 16 == 0 && at + 16 <= end; at += 16) {
        const uint4 loaded = *(const uint4*)(data + at);
        const unsigned words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        for (const unsigned word : words) {
            crc ^= word;
            for (int k = 0; k < 4; k++) crc = table[crc & 255] ^ crc >> 8;
        }
    }
    for (; at < end; at++) crc = table[(crc ^ data[at]) & 255] ^ crc >> 8;
    for (unsigned later = size - end, power = 1u << 23; later; later >>= 1, power = product(power, power))
        if (later & 1) crc = product(crc, power);
    atomicXor(&total, crc);
    __syncthreads();
    if (threadIdx.x == 0 && total != stored_checksum(sources, source_bytes)) statuses[blockIdx.x] = 1;
}
