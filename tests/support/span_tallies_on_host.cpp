// Runs span_tallies.cu on the host. It reads four counts and then the arrays, and writes the tallies.

#include <cmath>
#include <cstdio>
#include <cstring>

#include "cuda_on_host.h"

inline double __longlong_as_double(long long bits) { double value; return memcpy(&value, &bits, 8), value; }
inline long long __double_as_longlong(double value) { long long bits; return memcpy(&bits, &value, 8), bits; }
template <typename T> void atomicMax(T* place, T value) { if (value > *place) *place = value; }

#include "span_tallies.cu"

template <typename T> std::vector<T> take(size_t count) {
    std::vector<T> values(count);
    fread(values.data(), sizeof(T), count, stdin);
    return values;
}

int main() {
    const auto counts = take<long long>(4);
    const long long span_count = counts[0], zones = counts[1], layers = counts[2], pixels = counts[3];
    const auto values = take<float>(layers * pixels);
    const auto areas = take<double>(pixels);
    const auto spans = take<long long>(3 * span_count);
    const auto shares = take<double>(span_count);
    std::vector<Tally> tallies(layers * zones, Tally::none());
    for (long long sweep : {0, 1})
        launch({(unsigned)(span_count / (32 * RUN) + 1), 2}, 32, [&] {
            span_tallies(values.data(), areas.data(), spans.data(), shares.data(), span_count, zones, layers, pixels,
                         sweep, tallies.data());
        });
    fwrite(tallies.data(), sizeof(Tally), tallies.size(), stdout);
}
