// Runs the kernels of deflate.cu on one zlib piece at a time. Each buffer has just its size, so a stray access is seen.
// In: two numbers (see `Request`) and the piece. Out: the status, the decoded size, and the target.

#include <cstdio>

#include "cuda_on_host.h"
#include "deflate.cu"

struct Request { long long source_bytes, target_bytes; };

int main() {
    for (Request request; fread(&request, sizeof request, 1, stdin);) {
        const int skew = request.source_bytes % 7;
        std::vector<byte> packed(skew + request.source_bytes), decoded(request.target_bytes);
        byte *source = packed.data() + skew, *target = decoded.data();
        if (fread(source, 1, request.source_bytes, stdin) != (size_t)request.source_bytes) return 1;
        int status = -1;
        long long size = -1;
        launch({1, 1}, THREADS, [&] {
            inflate(&source, &request.source_bytes, &target, &request.target_bytes, &status, &size);
        });
        const long long answer[2] = {status, size};
        fwrite(answer, sizeof answer, 1, stdout);
        fwrite(target, 1, request.target_bytes, stdout);
    }
}
