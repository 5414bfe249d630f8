"""What the prefix cache saved, what it lost, and who was held for its sake."""

from msgspec import Struct

from ...telemetry.entries import LoggedRequest
from .counters import Distribution, Spread

REMEMBERED_CONVERSATIONS = 5000  # at least; at most twice as many
# An engine caches whole blocks, and a template may redo a prompt's end. A miss of history is
# taken for an eviction only if it is more than both of these.
_SMALL_MISS_TOKENS = 64
_SMALL_MISS_SHARE = 0.05


class Cache(Struct):
    prompt_tokens: int  # of the requests that say how much was cached
    cached_tokens: int
    expected_requests: int  # where that is the mirror's word, not the engine's
    recomputed_tokens: int
    recomputed_requests: int
    conversation_tokens: int | None
    size_tokens: int | None
    is_offloaded: bool  # the engine keeps some of it in host memory
    conversations_that_fit: int | None
    held_ms: Spread
    left_while_held: int

    @property
    def prefilled_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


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


class CacheUse:
    def __init__(self) -> None:
        self._history = History()
        self._prompt_tokens = self._cached_tokens = self._expected_requests = 0
        self._recomputed_tokens = self._recomputed_requests = 0
        self._later_turns = self._later_turn_tokens = 0
        self._held, self._left_while_held = Distribution(), 0

    def add(self, requests: list[LoggedRequest]) -> None:
        held = [request for request in requests if request.waited_for == "cache"]
        self._held.add(request.queue_ms for request in held)
        self._left_while_held += sum(r.outcome == "disconnected" and not r.ran for r in held)
        for request in requests:
            if not request.ran or not request.prompt_tokens:
                continue
            if (cached := cached_tokens(request)) is not None:
                self._prompt_tokens += request.prompt_tokens
                self._cached_tokens += cached
                self._expected_requests += request.cached_tokens is None
            if (recomputed := self._history.recomputed(request, cached)) is not None:
                self._later_turns += 1
                self._later_turn_tokens += request.prompt_tokens + (request.completion_tokens or 0)
                self._recomputed_tokens += recomputed
                self._recomputed_requests += recomputed > 0

    def figures(self, size_tokens: int | None, is_offloaded: bool) -> Cache:
        mean_size = (
            round(self._later_turn_tokens / self._later_turns) if self._later_turns else None
        )
        return Cache(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            expected_requests=self._expected_requests,
            recomputed_tokens=self._recomputed_tokens,
            recomputed_requests=self._recomputed_requests,
            conversation_tokens=mean_size,
            size_tokens=size_tokens,
            is_offloaded=is_offloaded,
            conversations_that_fit=size_tokens // mean_size if size_tokens and mean_size else None,
            held_ms=self._held.spread(),
            left_while_held=self._left_while_held,
        )
