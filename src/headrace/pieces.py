"""The tables in which storage tells a device how to decode chunks that are still compressed.

Both are C-contiguous int64 arrays. A *piece* table has a row for each independent run of bytes, and the
pieces cover each of the array's values exactly once. A *shuffle* table has a row for each chunk.
"""

from typing import Final

# Columns of a piece table. Offsets are bytes: SOURCE from the start of the slab, TARGET from the start of
# the first decoded chunk.
KIND: Final = 0
SOURCE: Final = 1
SOURCE_BYTES: Final = 2
TARGET: Final = 3
TARGET_BYTES: Final = 4
PIECE_COLUMNS: Final = 5

# Kinds of piece. Each after the first two has a `DeviceDecoder` in `headrace.codecs`.
COPY: Final = 0  # already decoded
REPEAT: Final = 1  # an absent chunk: the source, one fill value, is repeated
ZSTD: Final = 2  # one zstd frame
LZ4: Final = 3  # one raw LZ4 block
ZLIB: Final = 5  # one raw deflate stream, then the Adler-32 of its decoded bytes, big-endian
GZIP: Final = 6  # the same with their CRC-32, little-endian
XTC: Final = 8  # one frame of a trajectory; atoms that nobody needs may be left out, and so not covered

# A device has room for a zstd frame of this size, with a block for so many of its bytes and a few more.
ZSTD_MOST_FRAME_BYTES: Final = 1 << 30
ZSTD_BYTES_PER_BLOCK: Final = 2048
ZSTD_SPARE_BLOCKS: Final = 4

# Columns of a shuffle table: what Blosc did to each block of the chunk, to be undone after the pieces.
MODE: Final = 0
ELEMENT_BYTES: Final = 1
BLOCK_BYTES: Final = 2
SHUFFLE_COLUMNS: Final = 3

# Modes of shuffle.
PLAIN: Final = 0
BYTE_SHUFFLE: Final = 1
BIT_SHUFFLE: Final = 2
