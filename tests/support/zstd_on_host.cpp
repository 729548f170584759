// Runs the kernels of zstd.cu on one frame at a time. Each buffer has just its size, so a stray access is seen.
// In: five numbers (see `Request`) and the frame. Out: the status, the decoded size, and the target.

#include <cstdio>
#include <cstdlib>

#include "cuda_on_host.h"
#include "zstd.cu"

struct Request { long long source_bytes, target_bytes, blocks_at, heap_at, scratch_bytes; };

int main() {
    for (Request request; fread(&request, sizeof request, 1, stdin);) {
        // A device's buffer begins and ends at a multiple of 16 bytes, and a frame lies anywhere in it.
        const int skew = request.source_bytes % 13;
        std::vector<uint4> packed((skew + request.source_bytes + 15) / 16);
        std::vector<byte> decoded(request.target_bytes), scratch(request.scratch_bytes, 0xa5);
        byte *source = (byte*)packed.data() + skew, *target = decoded.data(), *heap = &scratch[request.heap_at];
        if (fread(source, 1, request.source_bytes, stdin) != (size_t)request.source_bytes) return 1;
        Frame* frames = (Frame*)scratch.data();
        Block* blocks = (Block*)&scratch[request.blocks_at];
        Taken taken = {};
        int status = -1;
        long long size = -1;
        launch({1, 1}, 1, [&] {
            find_blocks(&source, &request.source_bytes, &request.target_bytes, 1, &taken, frames, blocks, heap, &status);
        });
        launch({1, 2}, WARP, [&] { decode_streams(&taken, blocks, &status); });
        launch({1, 1}, THREADS, [&] { write_frames(frames, blocks, &target, &request.target_bytes, &status, &size); });
        const long long answer[2] = {status, size};
        fwrite(answer, sizeof answer, 1, stdout);
        fwrite(target, 1, request.target_bytes, stdout);
    }
}
