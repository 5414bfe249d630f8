"""Cuts a response's body into documents as it passes, in bounded memory and linear time."""

import functools
from codecs import BOM_UTF8

from .compression import ZLIB_ENCODINGS, Inflater
from .events import ReplyFacts
from .shapes import condense

MAX_DOCUMENT = 2 << 20
_PIECE_BYTES = 32 << 10
_MAX_INFLATED = 64 << 20
_SEARCHED_BYTES = 16 << 20  # of one chunk of a huge body, for counts that are far from its ends
_PATIENCE = 64  # documents
_NDJSON = ("ndjson", "jsonl", "json-lines", "stream+json")
_ERROR = b'{"type":"error"}'  # what an event of that name says, whatever its data
_NEWLINE = ord("\n")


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


class ReplyReader:
    def __init__(self, content_type: str, content_encoding: str, choices: int = 1) -> None:
        self.facts = ReplyFacts(choices)
        self._framing, self.is_stream, is_compressed = _format_of(content_type, content_encoding)
        self._inflater = Inflater(_MAX_INFLATED) if is_compressed else None
        self._framer: WholeBody | None = None  # made when there is something to frame
        self._documents = 0

    @property
    def has_first_token(self) -> bool:
        return self.is_stream and self.facts.has_output

    def events_in(self, unread: bytes) -> int:
        """Roughly, with no parsing."""
        return unread.count(b"\n" if self._framing is JsonLines else b"data:")

    def close(self, last_chunk: bytes = b"") -> None:
        is_whole = self._framing is WholeBody and not (self._framer or self._inflater)
        if is_whole and len(last_chunk) <= MAX_DOCUMENT:
            self.facts.read((last_chunk,))
        elif self._framing is not None:
            self.feed(last_chunk)
            self.facts.read(self._framer.close() if self._framer else ())
        self.facts.ended &= self.is_stream
        self._framing = None

    def feed(self, chunk: bytes) -> None:
        """Brings `facts` up to the last whole event."""
        if self._framing is None:
            return
        framer = self._framer = self._framer or self._framing()
        for start in range(0, len(chunk), _PIECE_BYTES):
            foreign = self._documents > _PATIENCE and not self.facts.recognised
            # Of a bulk export or a huge body, only the end is worth the time.
            skips = foreign or (self._framing is WholeBody and start > _SEARCHED_BYTES)
            if skips and len(chunk) - start > 2 * _PIECE_BYTES and (foreign or not self._inflater):
                continue
            piece = bytes(chunk[start : start + _PIECE_BYTES])
            for plain in self._inflater.feed(piece) if self._inflater else (piece,):
                documents = framer.feed(plain)
                self._documents += len(documents)
                self.facts.read(documents)


@functools.lru_cache(64)
def _format_of(
    content_type: str, content_encoding: str
) -> tuple[type[WholeBody] | None, bool, bool]:
    """How it is framed, if we can read it; whether it is a stream; whether it is compressed."""
    kind, encoding = content_type.lower(), content_encoding.strip().lower()
    framing: type[WholeBody] | None = WholeBody if "json" in kind else None
    if "event-stream" in kind:
        framing = ServerSentEvents
    elif any(name in kind for name in _NDJSON):
        framing = JsonLines
    is_compressed = encoding in ZLIB_ENCODINGS
    is_readable = is_compressed or encoding in ("", "identity")
    return framing if is_readable else None, framing in (JsonLines, ServerSentEvents), is_compressed
