"""Cuts a response into documents, in bounded memory and linear time."""

import itertools
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

MAX_DOCUMENT = 2 << 20
_EDGE = 32 << 10
_MAX_INFLATED = 64 << 20
_MAX_FIGURES = 8192
# Inside a JSON string the quote would be escaped, so generated text cannot match.
_FIGURE = re.compile(rb'_(?:tokens|count|reason)" ?: ?(?:\d{1,15}|(?:\{"type": ?)?"\w{1,40}")')
_LONGEST_FIGURE = 128


class Document(NamedTuple):
    data: bytes
    whole: bool  # else it is condensed
    event: bytes = b""  # the name that SSE gave it


class Framer(Protocol):
    def feed(self, chunk: bytes) -> Iterator[Document]: ...

    def close(self) -> Iterator[Document]: ...


def condense(data: bytes | bytearray) -> bytearray:
    """Both ends of a JSON document, and the counts and finish reasons from between them."""
    if len(data) <= 3 * _EDGE:
        return bytearray(data)
    # No figure holds a comma, so none is cut there.
    start = max(_EDGE, data.find(b",", _EDGE, _EDGE + _LONGEST_FIGURE))
    end = len(data) - _EDGE
    end = max(end, data.find(b",", end, end + _LONGEST_FIGURE))
    figures = [
        data[data.rfind(b'"', found.start() - 40, found.start()) : found.end()]
        for found in itertools.islice(_FIGURE.finditer(data, start, end), _MAX_FIGURES)
        if b'"' in data[found.start() - 40 : found.start()]
    ]
    return bytearray(b",").join([data[:start], *figures, data[end:]])


class _Clipped:
    """Collects bytes, and condenses them whenever they pass the limit."""

    def __init__(self) -> None:
        self._data = bytearray()
        self.whole = True

    def __bool__(self) -> bool:
        return bool(self._data)

    def add(self, piece: bytes) -> None:
        self._data += piece
        if len(self._data) > MAX_DOCUMENT:
            self._data, self.whole = condense(self._data), False

    def take(self) -> Document:
        document = Document(bytes(self._data), self.whole)
        self._data, self.whole = bytearray(), True
        return document


class WholeBody:
    def __init__(self) -> None:
        self._body = _Clipped()

    def feed(self, chunk: bytes) -> Iterator[Document]:
        self._body.add(chunk)
        return iter(())

    def close(self) -> Iterator[Document]:
        if self._body:
            yield self._body.take()


class Lines:
    """NDJSON, and the lines of SSE. Only CR and LF end a line: U+2028 is text."""

    def __init__(self) -> None:
        self._partial = _Clipped()
        self._after_cr = False

    @property
    def is_between_lines(self) -> bool:
        return not (self._partial or self._after_cr)

    def feed(self, chunk: bytes) -> Iterator[Document]:
        if not chunk:
            return
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = b"" if not lines or chunk.endswith((b"\n", b"\r")) else lines.pop()
        for line in lines:
            if self._partial:
                self._partial.add(line)
                yield self._partial.take()
            else:
                yield Document(line, True)
        self._partial.add(rest)

    def close(self) -> Iterator[Document]:
        if self._partial:
            yield self._partial.take()


class ServerSentEvents:
    def __init__(self) -> None:
        self._lines = Lines()
        self._data = _Clipped()
        self._event = b""

    @property
    def is_between_events(self) -> bool:
        return self._lines.is_between_lines and not (self._data or self._event)

    def feed(self, chunk: bytes) -> Iterator[Document]:
        return self._events(self._lines.feed(chunk))

    def close(self) -> Iterator[Document]:
        return self._events(iter((*self._lines.close(), Document(b"", True))))

    def _events(self, lines: Iterator[Document]) -> Iterator[Document]:
        for line, whole, _ in lines:
            field = line.removeprefix(b"\xef\xbb\xbf")
            if field.startswith(b"data:"):
                if self._data:
                    self._data.add(b"\n")
                self._data.add(field[5:])
                self._data.whole &= whole
            elif field.startswith(b"event:"):
                self._event = field[6:70].strip()
            elif not line:
                if self._data:
                    data, whole, _ = self._data.take()
                    yield Document(data, whole, self._event)
                self._event = b""


class Inflater:
    """Undoes gzip or deflate, a piece at a time. It gives up on a body past the limit."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._left = _MAX_INFLATED

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        while chunk and self._left > 0:
            if self._zlib.eof:  # gzip allows one member after another
                self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._zlib.decompress(chunk, 1 << 18)
            except zlib.error:
                self._left = 0
                return
            chunk = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            self._left -= len(piece)
            yield piece
