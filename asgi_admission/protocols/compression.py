"""Undoes a request's content encoding, a block at a time and only up to a limit."""

import zlib
from collections import deque
from collections.abc import Iterator

from .large_json import BLOCK, END_BYTES

ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")
_STEP = 4 << 10
_MAX_MEMBERS = 64
_MAX_WINDOW = 8 << 20  # what RFC 9659 allows zstd over HTTP


class Inflated:
    """Its blocks end early where the body is corrupt."""

    def __init__(self, body: memoryview, encoding: str, limit: int) -> None:
        self._body, self._encoding, self._limit = body, encoding, limit
        self._taken = self._given = 0
        self._has_ended = False
        self._end = b""

    def __iter__(self) -> Iterator[bytes]:
        for block in self._from_zstd() if self._encoding == "zstd" else self._from_zlib():
            self._given += len(block)
            self._end = (self._end + block[-END_BYTES:])[-END_BYTES:]
            yield block
            if self._given > self._limit:
                return
        self._has_ended = True

    def end(self, rest: Iterator[bytes]) -> bytes:
        """Takes the rest of its blocks. Empty if the limit comes first."""
        deque(rest, maxlen=0)
        return self._end if self._has_ended else b""

    @property
    def likely_length(self) -> int:
        """Of the whole, if the rest inflates as the part that was read did."""
        if self._has_ended:
            return self._given
        return self._given * len(self._body) // max(self._taken, 1)

    def read(self, size: int = _STEP) -> bytes:
        """More of the compressed body."""
        piece = bytes(self._body[self._taken : self._taken + size])
        self._taken += len(piece)
        return piece

    def _from_zlib(self) -> Iterator[bytes]:
        for _ in range(_MAX_MEMBERS):  # gzip allows one after another
            member = zlib.decompressobj(zlib.MAX_WBITS | 32)
            while not member.eof:
                piece = self.read()
                try:
                    block = member.decompress(piece, BLOCK)
                except zlib.error:
                    return
                if not (piece or block):
                    return
                self._taken -= len(member.unused_data or member.unconsumed_tail)
                yield block

    def _from_zstd(self) -> Iterator[bytes]:
        try:
            import zstandard  # SGLang has it, and it is the engine that takes zstd
        except ImportError:
            return
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        reader = decompressor.stream_reader(self, read_size=_STEP // 16)
        try:
            while block := reader.read(BLOCK):
                yield block
        except zstandard.ZstdError:
            return
