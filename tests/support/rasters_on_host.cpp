// Runs one launch of the kernels that make a raster's chunks. Its arguments lie in files, and it writes them back.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "cuda_on_host.h"

inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
template <typename T> T __shfl_up_sync(unsigned, T, int) { abort(); }
template <typename T> T __shfl_sync(unsigned, T, int) { abort(); }

#include "kernels.cu"

int main(int count, char** given) {
    std::vector<char*> data;
    std::vector<long> sizes;
    for (int i = 4; i < count; i++) {
        FILE* file = fopen(given[i], "rb");
        fseek(file, 0, SEEK_END);
        sizes.push_back(ftell(file));
        rewind(file);
        data.push_back((char*)malloc(sizes.back()));
        fread(data.back(), 1, sizes.back(), file);
        fclose(file);
    }
    const auto number = [&](int i) { return *(long long*)data[i]; };
    gridDim = {(unsigned)atoi(given[2]), (unsigned)atoi(given[3])}, blockDim = {32, 1};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
                if (std::string(given[1]) == "resample")
                    resample((long long*)data[0], number(1), number(2), number(3), (VALUE*)data[4], (VALUE*)data[5],
                             number(6), number(7), *(VALUE*)data[8]);
                else
                    place_parts((Part*)data[0], (Rule*)data[1], (byte*)data[2], (VALUE*)data[3], number(4),
                                *(VALUE*)data[5]);
    for (int i = 4; i < count; i++) {
        FILE* file = fopen(given[i], "wb");
        fwrite(data[i - 4], 1, sizes[i - 4], file);
        fclose(file);
    }
}
