"""What is known of the app's response so far."""

from collections.abc import Callable

from msgspec import Struct
from starlette.types import Message

from ..control.progress import Progress
from ..protocols.events import ReplyFacts
from ..protocols.reply import ReplyReader
from ..telemetry.log import Log
from .headers import whole_number

_BODY_MESSAGES = ("http.response.body", "http.response.zerocopysend")
_BATCH_BYTES = 32 << 10
_CHUNKS_BEFORE_FLOW = 6  # past these, a stream whose tokens we cannot read flows too
_NO_FACTS = ReplyFacts(1)


def is_last(message: Message) -> bool:
    if message["type"] in _BODY_MESSAGES:
        return not message.get("more_body", False)
    return bool(message["type"] == "http.response.pathsend")


class Response(Struct, eq=False, gc=False):
    _log: Log
    _on_first_token: Callable[[], Progress]
    status: int = 0
    is_stream: bool = False
    is_plain_event_stream: bool = False
    length: int | None = None
    started_at: float | None = None
    first_token_at: float | None = None
    last_chunk_at: float = 0
    silent_since: float | None = None  # None unless the app is at work
    body_bytes: int = 0
    bytes_sent: int = 0
    is_flowing: bool = False
    chunks: int = 0  # that have been read since it began to flow
    last_read: bytes = b""
    _progress: Progress = Progress()  # one that nobody reads, until it flows
    _reader: ReplyReader | None = None
    _unread: list[bytes] = []
    _read_at: int = 0  # of `body_bytes`
    _is_closed: bool = False

    @property
    def is_apps_failure(self) -> bool:
        """Rather than the request's fault. A 408 is the app's own timeout."""
        return self.status >= 500 or self.status == 408

    @property
    def is_whole(self) -> bool:
        return self.length is not None and self.body_bytes >= self.length

    def has_ended(self) -> bool:
        """Whether the client has all that it waits for, last chunk or not."""
        return self.is_whole or (self.is_stream and self.facts().ended)

    def facts(self) -> ReplyFacts:
        if self._unread:
            self._read()
        return self._reader.facts if self._reader else _NO_FACTS

    def tokens_so_far(self) -> int | None:
        """It parses nothing, so any thread may ask. An unread event counts as one token."""
        if (reader := self._reader) is None or not reader.has_first_token:
            return None
        return reader.facts.output_so_far() + reader.events_in(b"".join(self._unread))

    def note_start(
        self, status: int, headers: dict[bytes, bytes], choices: int, now: float
    ) -> None:
        self.status, self.started_at, header = status, now, headers.get
        self.length = whole_number(header(b"content-length"))
        kind, encoding = header(b"content-type", b""), header(b"content-encoding", b"")
        self._reader = ReplyReader(kind.decode("latin-1"), encoding.decode("latin-1"), choices)
        self.is_stream = self._reader.is_stream
        self.is_plain_event_stream = b"event-stream" in kind and not encoding

    def note_chunk(self, body: bytes, now: float) -> None:
        self.last_chunk_at = now
        self._progress.chunks += 1
        self.body_bytes += len(body)
        self._unread.append(bytes(body))
        if self.body_bytes >= self._read_at or not body:
            self._read()
            if self.first_token_at is None:
                self._look_for_first_token(now)

    def note_last(self, message: Message, now: float) -> int:
        """Returns the body bytes that it carries."""
        before, body = self.body_bytes, message.get("body", b"")
        if message["type"] != "http.response.body":  # a file, which the server sends
            self.body_bytes = max(before, self.length or 0)
        elif self.is_stream:
            self.note_chunk(body, now)
        else:
            self.body_bytes += len(body)
            self.close(body)
        return self.body_bytes - before

    def close(self, last_chunk: bytes = b"") -> None:
        if self._is_closed:
            return
        if self._unread:
            self._read()
        self._is_closed, self.last_read = True, b""
        try:
            if self._reader is not None:
                self._reader.close(last_chunk)
        except Exception as error:
            self._parser_failed(error)

    def _look_for_first_token(self, now: float) -> None:
        if self._reader is not None and self._reader.has_first_token:
            self.first_token_at = now
        has_flow = self.first_token_at is not None or self.chunks >= _CHUNKS_BEFORE_FLOW
        if has_flow and not self.is_flowing:
            self.is_flowing, self.chunks, self._progress = True, 0, self._on_first_token()

    def _read(self) -> None:
        """Once the first token is timed, events are read in batches, which is cheaper."""
        self.chunks += len(self._unread)
        unread, self._unread = b"".join(self._unread), []
        self.last_read = unread or self.last_read
        if self.first_token_at is not None:
            self._read_at = self.body_bytes + _BATCH_BYTES
        try:
            if self._reader is not None:
                self._reader.feed(unread)
        except Exception as error:
            self._parser_failed(error)

    def _parser_failed(self, error: Exception) -> None:
        self._reader = None
        self._log.warn("parser_failed", "A response could not be read.", error)
