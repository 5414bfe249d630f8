"""What is known of the app's response so far."""

from collections.abc import Callable

from starlette.types import Message

from ..observe.log import Log
from ..wire.facts import ReplyFacts
from ..wire.reply import ReplyReader
from .caller import read_headers, whole_number

_BODY_MESSAGES = ("http.response.body", "http.response.zerocopysend")


def is_last(message: Message) -> bool:
    if message["type"] in _BODY_MESSAGES:
        return not message.get("more_body", False)
    return bool(message["type"] == "http.response.pathsend")


class Response:
    def __init__(self, log: Log) -> None:
        self.choices = 1
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.length: int | None = None
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self._log = log
        self._reader: ReplyReader | None = None
        self._body_bytes = 0

    @property
    def is_stream(self) -> bool:
        return self._reader is not None and self._reader.is_stream

    def note(self, message: Message, now: float) -> int:
        """Returns the body bytes that the message carries."""
        if message["type"] == "http.response.start":
            self.status, self.started_at = message["status"], now
            self.headers = read_headers(message["headers"])
            self.length = whole_number(self.headers.get("content-length"))
            content = (self.headers.get(f"content-{name}", "") for name in ("type", "encoding"))
            self._reader = ReplyReader(next(content), next(content), self.choices)
            return 0
        if message["type"] == "http.response.body":
            body = message.get("body", b"")
            self._read(lambda reader: reader.feed(body))
            if self.first_token_at is None and self._reader and self._reader.has_first_token:
                self.first_token_at = now
            size = len(body)
        else:
            size = max(0, (self.length or 0) - self._body_bytes) if is_last(message) else 0
        self._body_bytes += size
        return size

    def facts(self) -> ReplyFacts:
        self._read(ReplyReader.catch_up)
        return self._reader.facts if self._reader else ReplyFacts(self.choices)

    def has_ended(self) -> bool:
        """Whether the client has all that it waits for, last chunk or not."""
        return self.facts().ended or (self.length is not None and self._body_bytes >= self.length)

    def close(self) -> None:
        self._read(ReplyReader.close)

    def _read(self, step: Callable[[ReplyReader], None]) -> None:
        if self._reader is not None:
            try:
                step(self._reader)
            except Exception as error:
                self._reader = None
                self._log.warn("parser_failed", "A response could not be read.", error)
