"""The log's requests as clients that can be played again, and in any number."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...simulation.prefix_cache import BLOCK
from ...simulation.traffic import PLACE_BITS, Request
from .excerpt import Visit, busiest, grouped

_TOKENS_LIKE_A_REQUEST = 25_000  # for the time that a replay takes
_SHIFT = 30.0  # seconds, by which a copy of a client may come sooner or later

Client = list[Visit]  # one request, or the turns of a conversation


@dataclass(kw_only=True)
class Sent(Request):
    visit: Visit


class Traffic:
    """So many times the requests of the busiest part, which has `most` of them at most.
    A long prompt counts as several."""

    def __init__(self, visits: Sequence[Visit], load: float, most: int) -> None:
        effort = 1 + sum(each.prompt for each in visits) / len(visits) / _TOKENS_LIKE_A_REQUEST
        self.visits = busiest(visits, math.ceil(most / effort / load))
        self.began = self.visits[0].arrived
        self.seconds = max(1, self.visits[-1].arrived - self.began)
        self._starts = list(self._copies(load))
        self.requests = sum(len(turns) for _, turns in self._starts)

    def clients(self, now: Callable[[], float]) -> Iterator[Iterator[Sent]]:
        for number, (start, turns) in enumerate(self._starts, 1):
            yield self._client(number, start, turns, now)

    def _copies(self, load: float) -> Iterator[tuple[float, Client]]:
        """Each client's start and turns. A part of a load is dealt out in turn, as by a router."""
        rng = random.Random(0)
        conversations = grouped(self.visits, lambda each: each.conversation or id(each))
        clients = (each for turns in conversations for each in _one_at_a_time(turns))
        for place, turns in enumerate(clients):
            start = turns[0].arrived - self.began
            room = self.seconds - (turns[-1].arrived - turns[0].arrived)
            for copy in range(math.ceil((place + 1) * load) - math.ceil(place * load)):
                shifted = rng.uniform(max(0, start - _SHIFT), min(room, start + _SHIFT))
                yield shifted if copy else start, turns

    def _client(
        self, number: int, start: float, turns: Client, now: Callable[[], float]
    ) -> Iterator[Sent]:
        """It sends nothing after the part's end, so a slow server gets fewer turns done."""
        names, blocks, before = itertools.count(number << PLACE_BITS), list[int](), None
        for turn in turns:
            pause = turn.arrived - (before.left or before.ended) if before else 0
            if before and now() + pause > self.seconds:
                return
            if turn.conversation or turn.shared:
                shared = list(range(turn.shared // BLOCK))
                blocks = max(blocks, shared, key=len)[: turn.prompt // BLOCK]
                blocks += itertools.islice(names, turn.prompt // BLOCK - len(blocks))
            before = turn
            yield Sent(
                *(start, max(1, turn.prompt), max(1, turn.output), turn.stream),
                patience=turn.patience,
                silence=turn.silence,
                max_tokens=turn.max_tokens,
                pause=pause,
                blocks=blocks,
                visit=turn,
            )

    def as_logged(self) -> list[Sent]:
        """With what each client really saw."""
        return [
            Sent(
                *(each.arrived - self.began, each.prompt, each.output, each.stream),
                status=200 if each.is_served else None if each.left else 503,
                first_token_at=each.first_token and each.first_token - self.began,
                ended_at=each.ended - self.began,
                cached=each.cached,
                visit=each,
            )
            for each in self.visits
        ]


def _one_at_a_time(turns: Client) -> Iterator[Client]:
    """A turn that did not wait for the reply before is another client's."""
    client = turns[:1]
    for before, turn in itertools.pairwise(turns):
        if turn.arrived < (before.left or before.ended) - 0.01:  # the log rounds its times
            yield client
            client = []
        client.append(turn)
    yield client
