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
_NO_FACTS = ReplyFacts(1)


def is_last(message: Message) -> bool:
    if message["type"] in _BODY_MESSAGES:
        return not message.get("more_body", False)
    return bool(message["type"] == "http.response.pathsend")


class Response(Struct, eq=False):
    _log: Log
    _on_first_token: Callable[[], Progress | None]
    status: int = 0
    is_stream: bool = False
    is_plain_event_stream: bool = False
    length: int | None = None
    started_at: float | None = None
    first_token_at: float | None = None
    last_chunk_at: float = 0
    last_chunk: bytes = b""  # of a stream
    body_bytes: int = 0
    chunks: int = 0  # after the first token
    _progress: Progress | None = None
    _chunks_before_flow: int = 6  # past these, a stream whose tokens we cannot read flows too
    _reader: ReplyReader | None = None
    _is_closed: bool = False

    @property
    def is_apps_failure(self) -> bool:
        """Rather than the request's fault. A 408 is the app's own timeout."""
        return self.status >= 500 or self.status == 408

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
        self.body_bytes += len(body)
        if (reader := self._reader) is not None:
            try:
                reader.feed(body)
            except Exception as error:
                self._parser_failed(error)
            if self.first_token_at is None and reader.has_first_token:
                self.first_token_at = now
        self.last_chunk_at, self.last_chunk = now, body
        if self._progress is not None:
            self.chunks += 1
            self._progress.chunks += 1
        elif self._chunks_before_flow:
            self._chunks_before_flow = (
                0 if self.first_token_at is not None else self._chunks_before_flow - 1
            )
            if not self._chunks_before_flow:
                self._progress = self._on_first_token()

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

    def facts(self) -> ReplyFacts:
        if self._reader is not None and not self._is_closed:
            try:
                self._reader.catch_up()
            except Exception as error:
                self._parser_failed(error)
        return self._reader.facts if self._reader else _NO_FACTS

    def tokens_so_far(self) -> int | None:
        """Any thread may ask."""
        reader = self._reader
        return reader.tokens_so_far() if reader else None

    @property
    def is_whole(self) -> bool:
        return self.length is not None and self.body_bytes >= self.length

    def has_ended(self) -> bool:
        """Whether the client has all that it waits for, last chunk or not."""
        return self.is_whole or (self.is_stream and self.facts().ended)

    def close(self, last_chunk: bytes = b"") -> None:
        self.last_chunk = b""
        if self._reader is not None and not self._is_closed:
            self._is_closed = True
            try:
                self._reader.close(last_chunk)
            except Exception as error:
                self._parser_failed(error)

    def _parser_failed(self, error: Exception) -> None:
        self._reader = None
        self._log.warn("parser_failed", "A response could not be read.", error)
