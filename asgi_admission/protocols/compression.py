"""Undoes a content encoding, a block at a time and only up to a limit."""

import io
import zlib
from collections.abc import Iterator

from .large_json import BLOCK

ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
_STEP = 4 << 10
_MAX_WINDOW = 8 << 20  # what RFC 9659 allows zstd over HTTP


class Inflater:
    """For gzip and deflate. It gives no more once the data is corrupt, or past the limit."""

    def __init__(self, limit: int) -> None:
        self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._left = limit
        self.taken = 0

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        while chunk and self._left > 0:
            if self._member.eof:  # gzip allows one after another, and empty ones take time too
                self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
                self._left -= _STEP
            try:
                block = self._member.decompress(chunk, BLOCK)
            except zlib.error:
                self._left = 0
                return
            rest = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            self.taken, chunk = self.taken + len(chunk) - len(rest), rest
            self._left -= len(block)
            yield block


class Inflated:
    """The blocks of a request's body. There are none if it is not in that encoding."""

    def __init__(self, body: bytes, encoding: str, limit: int) -> None:
        self._source, self._sent = io.BytesIO(body), len(body)
        self._taken, self._given, self._limit = 0, 0, limit
        self._blocks = self._from_zstd() if encoding == "zstd" else self._from_zlib()
        self._end = b""

    def __iter__(self) -> Iterator[bytes]:
        """It goes on where it last stopped."""
        while self._given < self._limit and (block := next(self._blocks, None)):
            self._given += len(block)
            self._end = (self._end + block)[-BLOCK:]
            yield block

    def length_and_end(self) -> tuple[int, bytes]:
        """Past the limit the end is unknown, and the rest is taken to inflate as the start did."""
        for _ in self:
            pass
        if self._given < self._limit:
            return self._given, self._end
        return self._given * self._sent // self._taken, b""

    def _from_zlib(self) -> Iterator[bytes]:
        inflater = Inflater(self._limit)
        while piece := self._source.read(_STEP):
            for block in filter(None, inflater.feed(piece)):
                self._taken = inflater.taken
                yield block

    def _from_zstd(self) -> Iterator[bytes]:
        try:
            import zstandard  # SGLang has it, and it is the engine that takes zstd
        except ImportError:
            return
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        reader = decompressor.stream_reader(self._source, read_size=_STEP // 16)
        try:
            while block := reader.read(BLOCK):
                self._taken = self._source.tell()
                yield block
        except zstandard.ZstdError:
            return
