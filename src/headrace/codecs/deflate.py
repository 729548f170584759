"""Deflate, as zlib and gzip wrap it: libdeflate decodes it on the host, and the kernels of `deflate.cu` on a GPU."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from headrace import pieces
from headrace.codecs.interface import Buffer, Damage, DeviceDecoder, DevicePieces
from headrace.codecs.streams import StreamCodec
from headrace.kernels import CudaSource, is_compiled

CUDA = CudaSource(Path(__file__).with_suffix(".cu"))
CHECKSUM_BYTES = 4
MOST_EXPANSION = 1032
"""Two bits can stand for 258 bytes."""
MACROS = {"THREADS": 256, "STRETCH_WORDS": 13, "TILE_BYTES": 12288, "LITERAL_TABLE_BITS": 11}
_CHECKING_THREADS = 512


class DeflateCodec(StreamCodec):
    def decompress(self, stored: Buffer, limit_bytes: int) -> Buffer:
        """libdeflate takes a chunk that is one sound stream. zlib takes any other, and says what is wrong."""
        with suppress(ImportError):
            import deflate

            with suppress(deflate.DeflateError):
                room_bytes = min(limit_bytes, MOST_EXPANSION * len(stored))
                decoded = getattr(deflate, f"{self.name}_decompress")(stored, room_bytes)
                # It stops after one stream, so that stream's trailer must be what ends the chunk.
                trailer = self.trailer(deflate, decoded)
                if bytes(stored).find(trailer) == len(stored) - len(trailer):
                    return memoryview(decoded)
        return super().decompress(stored, limit_bytes)

    def trailer(self, library: Any, decoded: Buffer) -> bytes:
        """The last bytes of a stream that decodes to these."""
        raise NotImplementedError


class Gzip(DeflateCodec):
    name = "gzip"

    def new_decoder(self) -> Any:
        return zlib.decompressobj(16 + zlib.MAX_WBITS)

    def trailer(self, library: Any, decoded: Buffer) -> bytes:
        return np.array([library.crc32(decoded), len(decoded) % 2**32], "<u4").tobytes()

    def device_kind(self) -> int | str:
        return pieces.GZIP


class Zlib(DeflateCodec):
    name = "zlib"

    def new_decoder(self) -> Any:
        return zlib.decompressobj()

    def trailer(self, library: Any, decoded: Buffer) -> bytes:
        return int(library.adler32(decoded)).to_bytes(CHECKSUM_BYTES, "big")

    def device_kind(self) -> int | str:
        return pieces.ZLIB


class DeflateOnDevice(DeviceDecoder):
    """A piece is a raw stream and then the checksum of its decoded bytes."""

    pieces_per_core = 1
    checking_kernel: ClassVar[str]

    def is_compiled(self) -> bool:
        return is_compiled(CUDA, MACROS)

    def on_gpu(self, pieces: DevicePieces) -> tuple[Any, Any]:
        import cupy

        count, table = len(pieces), pieces.addresses()
        statuses, sizes = cupy.empty(count, np.int32), cupy.empty(count, np.int64)
        CUDA.launch("inflate", count, MACROS["THREADS"], (*table, statuses, sizes), **MACROS)
        CUDA.launch(self.checking_kernel, count, _CHECKING_THREADS, (*table, statuses), **MACROS)
        return statuses, sizes

    def reference(self, source: bytes, target_bytes: int) -> Buffer:
        try:
            decoded = zlib.decompress(source[:-CHECKSUM_BYTES], -zlib.MAX_WBITS)
        except zlib.error as error:
            raise Damage(str(error)) from error
        if self.checksum(decoded) != source[-CHECKSUM_BYTES:]:
            raise Damage("it fails its checksum")
        return decoded

    def checksum(self, decoded: bytes) -> bytes:
        raise NotImplementedError


class ZlibOnDevice(DeflateOnDevice):
    kind = pieces.ZLIB
    checking_kernel = "check_adler32"

    def checksum(self, decoded: bytes) -> bytes:
        return zlib.adler32(decoded).to_bytes(CHECKSUM_BYTES, "big")


class GzipOnDevice(DeflateOnDevice):
    kind = pieces.GZIP
    checking_kernel = "check_crc32"

    def checksum(self, decoded: bytes) -> bytes:
        return zlib.crc32(decoded).to_bytes(CHECKSUM_BYTES, "little")
