"""Reads a response's body as it passes."""

from collections.abc import Iterator

from .facts import ReplyFacts
from .framing import Document, Framer, Inflater, Lines, ServerSentEvents, WholeBody
from .shapes import decode

_BATCH_BYTES = 16 << 10
_PIECE_BYTES = 32 << 10
_PATIENCE = 64  # documents
_NDJSON = ("ndjson", "jsonl", "json-lines", "stream+json")


class ReplyReader:
    def __init__(self, content_type: str, content_encoding: str, choices: int = 1) -> None:
        self.facts = ReplyFacts(choices)
        self._pending = bytearray()
        self._documents = 0
        self._framer = _framer(content_type.lower())
        self.is_stream = isinstance(self._framer, Lines | ServerSentEvents)
        self._is_sse = isinstance(self._framer, ServerSentEvents)
        encoding = content_encoding.strip().lower()
        self._inflater = Inflater() if encoding in ("gzip", "x-gzip", "deflate") else None
        if self._inflater is None and encoding not in ("", "identity"):
            self._framer = None

    @property
    def has_first_token(self) -> bool:
        return self.is_stream and self.facts.has_output

    def tokens_so_far(self) -> int | None:
        """It parses nothing, so any thread may ask. An unread event counts as one token."""
        if not self.facts.has_output:
            return None
        unread = self._pending.count(b"data:" if self._is_sse else b"\n")
        return self.facts.output_so_far() + unread

    def feed(self, chunk: bytes) -> None:
        if self._framer is None:
            return
        # Once the first token is timed, events are read in batches, which is cheaper.
        if self.facts.has_output and len(self._pending) + len(chunk) < _BATCH_BYTES:
            self._pending += chunk
        else:
            self.catch_up()
            self._read(chunk)

    def close(self) -> None:
        self.catch_up()
        if self._framer is not None:
            self._note(self._framer.close())
            self._framer = None

    def catch_up(self) -> None:
        """Bring `facts` up to the last whole event."""
        if self._pending:
            pending, self._pending = bytes(self._pending), bytearray()
            self._read(pending)

    def _read(self, chunk: bytes) -> None:
        assert self._framer is not None
        for start in range(0, len(chunk), _PIECE_BYTES):
            foreign = self._documents > _PATIENCE and not self.facts.recognised
            if foreign and len(chunk) - start > 2 * _PIECE_BYTES:
                continue  # a bulk export: only its end, where a marker would be, is worth the time
            piece = bytes(chunk[start : start + _PIECE_BYTES])
            for plain in self._inflater.feed(piece) if self._inflater else (piece,):
                self._note(self._framer.feed(plain))

    def _note(self, documents: Iterator[Document]) -> None:
        for document in documents:
            self._documents += 1
            opening = document.data[:64].strip()
            if opening == b"[DONE]":
                self.facts.ended = True
            # Of lists, only SGLang's batch is ours to read; an `error` in another is an item's.
            elif not opening.startswith(b"[") or b'"meta_info"' in document.data:
                for position, event in enumerate(decode(document)):
                    self.facts.note(event, position)
            if document.event == b"error":
                self.facts.fail()
            self.facts.ended &= self.is_stream


def _framer(content_type: str) -> Framer | None:
    if "event-stream" in content_type:
        return ServerSentEvents()
    if any(name in content_type for name in _NDJSON):
        return Lines()
    return WholeBody() if "json" in content_type else None
