"""Adds up the tokens of a WebSocket's turns, each of which is a reply's stream of events."""

from starlette.types import Message

from ..protocols.reply import ReplyReader
from ..protocols.tokens import Usage

_BYTES_A_TOKEN = 4


class Tally:
    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.is_exact = True
        self._begin_turn()

    @property
    def is_between_turns(self) -> bool:
        return self.usage is not None and not self._reader.facts.has_output

    def note_question(self, message: Message) -> None:
        self._asked_bytes += len(message.get("text") or "")

    def note_event(self, message: Message) -> bool:
        """Whether it has ended a turn."""
        event = message.get("bytes") or (message.get("text") or "").encode(errors="replace")
        if not event.startswith(b"{"):
            return False
        self._reader.feed(event.replace(b"\n", b" ") + b"\n")
        if b'"usage"' not in event:
            return False
        self._reader.catch_up()
        usage = self._reader.facts.reported()
        is_last = self._reader.facts.ended or usage.finish_reason or b'"response.done"' in event
        if is_last:
            self.end_turn()
        return bool(is_last)

    def end_turn(self) -> None:
        """What it has not reported is estimated, so leaving before its end is not free."""
        self._reader.catch_up()
        facts = self._reader.facts
        turn, before = facts.reported(), self.usage or Usage()
        if facts.has_output and None in (turn.prompt_tokens, turn.completion_tokens):
            self.is_exact = False
            turn = turn.over(Usage(self._asked_bytes // _BYTES_A_TOKEN, facts.estimated_output()))
        if turn.completion_tokens is not None:
            self.usage = Usage(
                _sum(before.prompt_tokens, turn.prompt_tokens),
                _sum(before.completion_tokens, turn.completion_tokens),
                _sum(before.reasoning_tokens, turn.reasoning_tokens),
                _sum(before.cached_tokens, turn.cached_tokens),
                turn.finish_reason,
            )
        self._begin_turn()

    def _begin_turn(self) -> None:
        self._reader, self._asked_bytes = ReplyReader("application/x-ndjson", ""), 0


def _sum(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)
