"""What the middleware is compared with: a bare engine, and fixed limits that are tuned by a sweep.

A sweep is dozens of runs, so these step the simulated batch directly, with no event loop.
"""

import functools
import heapq
import math
from collections import deque

from asgi_admission.simulation.batch import Batch, Sequence
from asgi_admission.simulation.replay import PERMITS
from asgi_admission.simulation.traffic import Request

_LIMITS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, PERMITS)


class _Started(Sequence):
    def __init__(self, request, is_batch=False):
        super().__init__(request.prompt, request.output)
        self.request, self.is_batch, self.first_token_at = request, is_batch, None

    def as_served(self, now):
        seen = {"status": 200, "first_token_at": self.first_token_at, "ended_at": now}
        return Request(self.request.at, self.prompt, self.length, self.request.stream, **seen)


def served(card, requests, until=math.inf, limit=math.inf, queue_timeout=math.inf, job=((), 0)):
    """Those that are served, behind a limit with a queue in arrival order, as in a proxy.
    `job` is the rows of a batch job beside them, and how many of those are always under way."""
    batch, queue, leaving, done = Batch(card), deque(requests), [], []
    now, running, (rows, job_room) = 0.0, set(), job
    while now < until and (queue or batch.is_busy or job_room):
        while leaving and leaving[0][0] <= now:
            batch.drop(sequence := heapq.heappop(leaving)[-1])
            running.discard(sequence)
        while queue and queue[0].at <= now and len(running) < limit:
            request = queue.popleft()
            if now - request.at < min(queue_timeout, request.patience):
                batch.waiting.append(sequence := _Started(request))
                running.add(sequence)
                heapq.heappush(leaving, (request.at + request.patience, -len(queue), sequence))
        for _ in range(job_room):
            batch.waiting.append(_Started(Request(now, *next(rows)[1:]), is_batch=True))
        job_room = 0
        if not batch.is_busy:
            now = queue[0].at if queue else until
            continue
        now += batch.begin_step()
        begun, ended = batch.end_step()
        for sequence in begun:
            sequence.first_token_at = now
        for sequence in ended:
            running.discard(sequence)
            job_room += sequence.is_batch
            if now - sequence.request.at <= sequence.request.patience:
                done.append(sequence.as_served(now))
    return done


def best_fixed(card, requests, until, score, longest_wait):
    """The highest `score`, with its limit and queue timeout. It sweeps each of them in turn."""
    timeouts = [longest_wait * share for share in (0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)]

    @functools.cache
    def tried(limit, timeout):
        return score(served(card, requests, until, limit, timeout)), limit, timeout

    _, limit, timeout = max(tried(each, timeouts[3]) for each in _LIMITS)
    for step in (0.12, 0.04):
        _, limit, timeout = max(tried(limit, each) for each in timeouts)
        near = {round(limit * (1 + step * steps)) for steps in range(-2, 3)}
        best = _, limit, timeout = max(tried(each, timeout) for each in near)
    return best


def highest_cap(is_good):
    """By bisection, then the next few, since one that fails may lie below one that does not."""
    low, high = 0, PERMITS
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_good(middle) else (low, middle)
    return max([low, *filter(is_good, range(low + 2, low + 6))])
