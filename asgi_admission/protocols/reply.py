"""Reads a response's body as it passes."""

import functools
from collections.abc import Iterator

from . import fast_decoder
from .events import ReplyFacts, decode
from .framing import MAX_DOCUMENT, Document, Framer, Inflater, Lines, ServerSentEvents, WholeBody

BATCH_BYTES = 32 << 10
_PIECE_BYTES = 32 << 10
_SEARCHED_BYTES = 16 << 20  # of one chunk of a huge body, for counts that are far from its ends
_PATIENCE = 64  # documents
_CLOSING_EVENTS = 3  # the finish reason, the usage and the end marker
_NDJSON = ("ndjson", "jsonl", "json-lines", "stream+json")


class ReplyReader:
    def __init__(self, content_type: str, content_encoding: str, choices: int = 1) -> None:
        self.facts = ReplyFacts(choices)
        self.pending = bytearray()
        self._framing, self.is_stream, is_compressed = _format_of(content_type, content_encoding)
        self._inflater = Inflater() if is_compressed else None
        self._framer: Framer | None = None  # made when there is something to frame
        self._documents = 0

    @property
    def has_first_token(self) -> bool:
        return self.is_stream and self.facts.has_output

    def tokens_so_far(self) -> int | None:
        """It parses nothing, so any thread may ask. An unread event counts as one token."""
        if not self.has_first_token:
            return None
        unread = self.pending.count(b"\n" if self._framing is Lines else b"data:")
        return self.facts.output_so_far() + unread

    def feed(self, chunk: bytes) -> None:
        # Once the first token is timed, events are read in batches, which is cheaper.
        if self.facts.has_output and len(chunk) < BATCH_BYTES:
            self.pending += chunk
            if len(self.pending) >= BATCH_BYTES:
                self.catch_up()
        elif self._framing is not None:
            self.catch_up()
            self._read(chunk)

    def close(self, last_chunk: bytes = b"") -> None:
        is_whole = self._framing is WholeBody and not (self._framer or self._inflater)
        usual = (
            is_whole and len(last_chunk) <= MAX_DOCUMENT and fast_decoder.usage_of_reply(last_chunk)
        )
        if usual:
            self.facts.usage, response_id = usual
            self.facts.note_id(response_id)
        elif self._framing is not None:
            self.feed(last_chunk)
            self.catch_up()
            if self._framer is not None:
                self._note(self._framer.close())
        self._framing = None

    def catch_up(self) -> None:
        """Bring `facts` up to the last whole event."""
        if self.pending:
            pending = bytes(self.pending)
            self.pending.clear()
            if self._framing is not None:
                self._read(pending[self._read_usual_start(pending) :])

    def _read_usual_start(self, events: bytes) -> int:
        """Returns how many bytes it has read."""
        framer = self._framer
        if self._inflater or not (
            isinstance(framer, ServerSentEvents) and framer.is_between_events
        ):
            return 0
        # The closing events are not usual ones, and the end marker saves finding that out.
        tokens = None if events.endswith(b"[DONE]\n\n") else fast_decoder.tokens_of_chunks(events)
        end = len(events)
        if tokens is None:
            end = _before_closing_events(events)
            if (tokens := fast_decoder.tokens_of_chunks(events[:end])) is None:
                return 0
        self.facts.note_text(tokens)
        return end

    def _read(self, chunk: bytes) -> None:
        assert self._framing is not None
        for start in range(0, len(chunk), _PIECE_BYTES):
            foreign = self._documents > _PATIENCE and not self.facts.recognised
            # Of a bulk export or a huge body, only the end is worth the time.
            skips = foreign or (self._framing is WholeBody and start > _SEARCHED_BYTES)
            if skips and len(chunk) - start > 2 * _PIECE_BYTES and (foreign or not self._inflater):
                continue
            piece = bytes(chunk[start : start + _PIECE_BYTES])
            framer = self._framer = self._framer or self._framing()
            for plain in self._inflater.feed(piece) if self._inflater else (piece,):
                self._note(framer.feed(plain))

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


def _before_closing_events(events: bytes) -> int:
    end = len(events)
    for _ in range(_CLOSING_EVENTS + 1):
        end = max(0, events.rfind(b"\n\n", 0, end))
    return end + 2


@functools.lru_cache(64)
def _format_of(content_type: str, content_encoding: str) -> tuple[type[Framer] | None, bool, bool]:
    """How it is framed, if we can read it; whether it is a stream; whether it is compressed."""
    kind, encoding = content_type.lower(), content_encoding.strip().lower()
    framing: type[Framer] | None = WholeBody if "json" in kind else None
    if "event-stream" in kind:
        framing = ServerSentEvents
    elif any(name in kind for name in _NDJSON):
        framing = Lines
    is_compressed = encoding in ("gzip", "x-gzip", "deflate")
    is_readable = is_compressed or encoding in ("", "identity")
    return framing if is_readable else None, framing in (Lines, ServerSentEvents), is_compressed
