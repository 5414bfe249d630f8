"""Cuts a response into documents, in bounded memory and linear time."""

import itertools
import re
from codecs import BOM_UTF8

MAX_DOCUMENT = 2 << 20
_EDGE = 32 << 10
_MAX_FIGURES = 8192
# Inside a JSON string the quote would be escaped, so generated text cannot match.
_FIGURE = re.compile(
    rb'_(?:tokens|count|reason|evaluated|predicted)" ?: ?(?:\d{1,15}|(?:\{"type": ?)?"\w{1,40}")'
)
_LONGEST_FIGURE = 128
_ERROR = b'{"type":"error"}'  # what an event of that name says, whatever its data
_NEWLINE = ord("\n")


def condense(data: bytes | bytearray) -> bytearray:
    """Both ends of a JSON document, and the counts and finish reasons from between them.

    A null byte marks each cut, so that no decoder takes the result for whole.
    """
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
    return bytearray(b",\0").join([data[:start], *figures, data[end:]])


class WholeBody:
    def __init__(self) -> None:
        self._open = bytearray()  # the document that has not ended yet

    def feed(self, chunk: bytes) -> list[bytes]:
        self._open += chunk
        if len(self._open) > MAX_DOCUMENT:
            self._open = condense(self._open)
        return []

    def close(self) -> list[bytes]:
        return self._documents(bytes(self._open)) if self._open else []

    def _documents(self, ended: bytes) -> list[bytes]:
        return [ended]


class JsonLines(WholeBody):
    """NDJSON. Only CR and LF end a line: U+2028 is text."""

    _separator = b"\n"
    _is_after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if chunk and (self._is_after_cr or b"\r" in chunk):
            chunk = chunk.removeprefix(b"\n") if self._is_after_cr else chunk
            self._is_after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._open.endswith(b"\n"):  # half of a separator
            chunk = b"\n" + chunk
            self._open.pop()
        ended, separator, rest = chunk.rpartition(self._separator)
        if not separator:
            return super().feed(chunk)
        if self._open:
            ended = bytes(self._open) + ended
        self._open = bytearray(rest)
        return self._documents(ended)

    def _documents(self, ended: bytes) -> list[bytes]:
        return ended.split(self._separator)


class ServerSentEvents(JsonLines):
    _separator = b"\n\n"

    def _documents(self, ended: bytes) -> list[bytes]:
        before, *documents = (b"\n\n" + ended).split(b"\n\ndata:")
        if not before and _NEWLINE not in b"".join(documents):  # each is one line, as is usual
            return documents
        documents = []
        for event in ended.split(self._separator):
            lines = event.removeprefix(BOM_UTF8).split(b"\n")
            if data := [line[5:] for line in lines if line.startswith(b"data:")]:
                documents.append(b"\n".join(data))
                if b"event: error" in lines or b"event:error" in lines:
                    documents.append(_ERROR)
        return documents
