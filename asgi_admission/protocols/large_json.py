"""Makes a large JSON document small enough to decode, a block at a time.

The decoder holds the interpreter's lock, so a large document would pause the event loop even from
another thread. Here each long string is replaced by its start and a note of what is left out.
"""

import re
from collections.abc import Iterable

from msgspec import Raw

from .tokens import MEDIA_BYTES, is_base64

Buffer = bytes | bytearray | memoryview

BLOCK = 64 << 10
MAX_ABRIDGED = 4 << 20
END_BYTES = 16 << 10  # at each end of a body that is not read whole, searched for options
MEDIA = b"data:;base64,"  # stands for a string of base64
NOTE = "\x7f"  # then the characters left out, and the bytes that UTF-8 adds to them

_LONG = 1024
_LONG_RUN = re.compile(rb'"(?=[^"]{%d})' % _LONG)
_PLAIN_START = re.compile(rb"[^\\\x7f-\xff]{0,256}")
_UNMASK = bytes.maketrans(b"\1\2", b'\\"')
_NOTES = re.compile(rb"\x7f(\d{1,12}) (\d{1,12})")


def blocks(data: Buffer | Raw) -> Iterable[bytes]:
    if len(data) <= BLOCK:
        return (bytes(memoryview(data)),)
    view = memoryview(data)
    return (bytes(view[start : start + BLOCK]) for start in range(0, len(view), BLOCK))


def count(data: Buffer | Raw, *needles: bytes) -> int:
    found = 0
    for block in blocks(data):
        found += sum(map(block.count, needles))
    return found


def measure(data: Buffer | Raw) -> tuple[int, int]:
    """The characters of JSON text, and the bytes that UTF-8 adds, with what was left out."""
    characters, added = left_out(data)
    for block in blocks(data):
        more, more_added = _measure(block)
        characters, added = characters + more, added + more_added
    return characters, added


def left_out(data: Buffer | Raw) -> tuple[int, int]:
    characters = added = 0
    for note in _NOTES.finditer(memoryview(data)):
        characters, added = characters + int(note[1]), added + int(note[2])
    return characters, added


def without_surrogates(json: memoryview) -> memoryview:
    """Each half of an emoji becomes some other character, in place if it can be written to."""
    json = memoryview(bytearray(json)) if json.readonly else json
    for start in range(0, len(json), BLOCK):
        block = json[start : start + BLOCK + 2]
        block[:] = bytes(block).replace(b"\\ud", b"\\uf").replace(b"\\uD", b"\\uf")
    return json


def _measure(text: bytes) -> tuple[int, int]:
    characters = len(text) if text.isascii() else len(text.decode(errors="ignore"))
    added = len(text) - characters
    if b"\\" in text:
        escapes, pairs = text.count(b"\\u"), text.count(b"\\ud8")
        characters -= text.count(b"\\") + 4 * escapes + pairs
        added += 2 * (escapes - text.count(b"\\u00")) - pairs
    return max(characters, 0), added


class _LongString:
    def __init__(self, opening: bytes) -> None:
        start = _PLAIN_START.match(opening)
        self._start = start[0] if start else b""
        self._characters, self._added = -len(self._start), 0
        self._in_media = self._has_media = False

    def add(self, piece: bytes) -> None:
        if len(piece) >= MEDIA_BYTES:  # a short last piece is of a kind with the one before
            self._in_media = is_base64(piece.decode("latin-1"))
            self._has_media |= self._in_media
        if not self._in_media:
            characters, added = _measure(piece)
            self._characters += characters
            self._added += added

    def abridged(self) -> bytes:
        if self._has_media and self._characters <= 0:
            return MEDIA
        return b"%b\x7f%d %d" % (self._start, max(self._characters, 0), self._added)


class Abridged:
    """It stops reading at `max_bytes` of result, or after `max_strings` strings."""

    def __init__(
        self, source: Iterable[bytes], max_strings: int, max_bytes: int = MAX_ABRIDGED
    ) -> None:
        self.json = bytearray()
        self.bytes_read = 0
        self._quotes = 0
        self._open: _LongString | None = None
        unfinished = b""
        for block in source:
            if len(self.json) > max_bytes or self._quotes > 2 * max_strings:
                break
            self.bytes_read += len(block)
            unfinished = self._add(unfinished + block)
        if self._open is not None:
            self.json += self._open.abridged()
        self._keep(unfinished)

    def _add(self, block: bytes) -> bytes:
        """Returns the end of it that cannot be judged without the next block."""
        escape = b""
        if b"\\" in block:  # masked, so that each quote that is left begins or ends a string
            block = block.replace(b"\\\\", b"\\\1").replace(b'\\"', b"\\\2")
            if block.endswith(b"\\"):
                block, escape = block[:-1], b"\\"
        at = 0
        while True:
            if self._open is not None:
                end = block.find(b'"', at)
                self._open.add(block[at:end] if end >= 0 else block[at:])
                if end < 0:
                    return escape
                self.json += self._open.abridged() + b'"'
                self._open, at = None, end + 1
            start = _next_long_string(block, at)
            is_unfinished = start >= 0 and block.find(b'"', start + 1) < 0
            if start < 0:
                self._keep(block[at:])
                return escape
            if is_unfinished and len(block) - start <= MEDIA_BYTES:
                self._keep(block[at:start])
                return block[start:] + escape
            self._keep(block[at : start + 1])
            at = start + 1
            self._open = _LongString(block[at : at + _LONG])

    def _keep(self, json: bytes) -> None:
        self.json += json.translate(_UNMASK)
        self._quotes += json.count(b'"')


def _next_long_string(block: bytes, at: int) -> int:
    """The opening quote of a string that is long or has no end yet, from outside of any; or -1."""
    quotes = 0
    for run in _LONG_RUN.finditer(block, at):
        quotes += block.count(b'"', at, run.end())
        at = run.end()
        if quotes % 2:
            return run.start()
    return block.rfind(b'"') if (quotes + block.count(b'"', at)) % 2 else -1
