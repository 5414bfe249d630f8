"""What the prefix cache saved, what it lost, and who was held for its sake."""

from msgspec import Struct, field

from ...telemetry.entries import LoggedRequest
from .counters import Spread

REMEMBERED_CONVERSATIONS = 5000  # at least; at most twice as many
# An engine caches whole blocks, and a template may redo a prompt's end. A miss of history is
# taken for an eviction only if it is more than both of these.
_SMALL_MISS_TOKENS = 64
_SMALL_MISS_SHARE = 0.05


def cached_tokens(request: LoggedRequest) -> int | None:
    """As the engine reported, else as the mirror expected."""
    cached = request.cached_tokens
    if cached is None:
        cached = request.expected_cached_tokens
    if cached is None or not request.prompt_tokens:
        return None
    return cached if cached < request.prompt_tokens else request.prompt_tokens


class History:
    """The latest turn of each recent conversation."""

    def __init__(self) -> None:
        self._recent: dict[str, tuple[float, int]] = {}
        self._older: dict[str, tuple[float, int]] = {}

    def recomputed(self, turn: LoggedRequest, cached: int | None) -> int | None:
        """The tokens that the turn before had sent, and that were no longer cached.

        None if it continues no turn. That is so too if its prompt is shorter than the one before:
        its client has cut or rewritten the history, and the log cannot tell how much is the same.
        """
        if not turn.conversation or not turn.prompt_tokens:
            return None
        before = self._recent.get(turn.conversation) or self._older.get(turn.conversation)
        ended_at = turn.logged_at or 0
        self._recent[turn.conversation] = ended_at, turn.prompt_tokens
        if len(self._recent) >= REMEMBERED_CONVERSATIONS:
            self._recent, self._older = {}, self._recent
        if before is None:
            return None
        earlier_end, sent = before
        if ended_at < earlier_end or turn.prompt_tokens < sent:
            return None
        missed = 0 if cached is None else sent - cached
        return missed if missed > _SMALL_MISS_TOKENS and missed > sent * _SMALL_MISS_SHARE else 0


class Cache(Struct, dict=True):
    prompt_tokens: int = 0  # of the requests that say how much was cached
    cached_tokens: int = 0
    expected_requests: int = 0  # where that is the mirror's word, not the engine's
    recomputed_tokens: int = 0
    recomputed_requests: int = 0
    conversation_tokens: int | None = None
    size_tokens: int | None = None
    is_offloaded: bool = False  # the engine keeps some of it in host memory
    conversations_that_fit: int | None = None
    held_ms: Spread = field(default_factory=Spread)
    left_while_held: int = 0

    def __post_init__(self) -> None:
        self._history, self._later_turns, self._later_turn_tokens = History(), 0, 0

    @property
    def prefilled_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    def add(self, requests: list[LoggedRequest]) -> None:
        held = [request for request in requests if request.waited_for == "cache"]
        self.held_ms.add(request.queue_ms for request in held)
        self.left_while_held += sum(r.outcome == "disconnected" and not r.ran for r in held)
        for request in requests:
            if not request.ran or not (prompt := request.prompt_tokens):
                continue
            if (cached := cached_tokens(request)) is not None:
                self.prompt_tokens += prompt
                self.cached_tokens += cached
                if request.cached_tokens is None:
                    self.expected_requests += 1
            if (recomputed := self._history.recomputed(request, cached)) is not None:
                self._later_turns += 1
                self._later_turn_tokens += prompt + (request.completion_tokens or 0)
                if recomputed:
                    self.recomputed_tokens += recomputed
                    self.recomputed_requests += 1

    def finish(self, size_tokens: int | None, is_offloaded: bool) -> None:
        self.size_tokens, self.is_offloaded = size_tokens, is_offloaded
        if self._later_turns:
            self.conversation_tokens = round(self._later_turn_tokens / self._later_turns)
            if size_tokens:
                self.conversations_that_fit = size_tokens // self.conversation_tokens
