"""Fills in what a log cannot have: how long a lost reply would have been, and how long a client
that was served would have waited."""

import bisect
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np

from .excerpt import Visit, grouped

_FEWEST_LEAVING = 5  # to say anything of those who stayed
_NEIGHBOURS = 20  # on each side, whose pace a lost reply is taken to have had


def fill_gaps(visits: Sequence[Visit]) -> None:
    rng = random.Random(0)
    sized = [each for each in visits if _is_sized(each)]
    for alike in grouped(visits, lambda each: each.request_class):
        own = [each for each in alike if _is_sized(each)]
        _guess_sizes(alike, own or sized, rng)
    for alike in grouped(visits, lambda each: (each.request_class, each.stream)):
        _guess_patience(alike, rng)


def _is_sized(visit: Visit) -> bool:
    return visit.is_served and visit.prompt + visit.output > 0


def _guess_sizes(visits: Sequence[Visit], sized: Sequence[Visit], rng: random.Random) -> None:
    unsized = [each for each in visits if not _is_sized(each)]
    seen = [*(each.output for each in sized), *_tokens_made(unsized, sized)]
    outputs = _beyond(seen, [True] * len(sized) + [False] * len(unsized), rng)
    longest = max(seen)
    for visit, output in zip(unsized, outputs[len(sized) :], strict=True):
        visit.output = round(min(output, visit.max_tokens or longest))
    turn_before: dict[str | None, Visit] = {}
    for visit in visits:
        if not visit.prompt:
            like = turn_before.get(visit.conversation) or rng.choice(sized)
            visit.prompt, visit.cached, visit.shared = like.prompt, like.cached, like.shared
        if visit.conversation:
            turn_before[visit.conversation] = visit


def _tokens_made(unsized: Sequence[Visit], sized: Sequence[Visit]) -> Iterator[float]:
    """By the time that each generated for, at the pace of those that came at about that time."""

    def seconds(visit: Visit) -> float:
        began = visit.first_token if visit.stream else visit.started
        return visit.ended - began if began else 0

    for visit in unsized:
        place = bisect.bisect(sized, visit.arrived, key=lambda each: each.arrived)
        near = sized[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        pace = sum(each.output for each in near) / max(sum(map(seconds, near)), 0.001)
        yield max(visit.output, pace * seconds(visit))


def _guess_patience(visits: Sequence[Visit], rng: random.Random) -> None:
    leavers = [each for each in visits if each.left]
    # If nobody left a stream that had begun, it is silence that they mind.
    minds_silence = visits[0].stream and not any(each.first_token for each in leavers)
    stays = [(v.left or (minds_silence and v.first_token) or v.ended) - v.arrived for v in visits]
    guesses = _beyond(stays, [bool(each.left) for each in visits], rng)
    for visit, guess in zip(visits, guesses, strict=True):
        seconds = guess if visit.left or len(leavers) >= _FEWEST_LEAVING else math.inf
        silence, whole = (seconds, math.inf) if minds_silence else (math.inf, seconds)
        declared = visit.timeout or math.inf
        visit.silence = min(silence, declared)
        visit.patience = whole if visit.stream else min(whole, declared)


def _beyond(values: Sequence[float], are_final: Sequence[bool], rng: random.Random) -> list[float]:
    """A value that is not final was cut short. It is replaced by a draw from the final ones above
    it, weighted by Kaplan and Meier's estimate, or by infinity for what that leaves over."""
    order = np.argsort(values, kind="stable")
    # One more than are still there, or the very last would speak for all.
    hazards = np.array(are_final)[order] / (np.arange(len(values), 0, -1) + 1)
    steps = [*np.array(values)[order].tolist(), math.inf]
    reached = (1 - np.cumprod(1 - hazards)).tolist()  # the share whose value is at most each step

    def draw(value: float) -> float:
        share = rng.uniform(reached[bisect.bisect(steps, value) - 1], 1)
        return float(steps[bisect.bisect(reached, share)])

    return [v if is_final else draw(v) for v, is_final in zip(values, are_final, strict=True)]
