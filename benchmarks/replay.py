"""The public traces as requests, and clients for them in virtual time."""

import asyncio
import csv
import functools
import gzip
import itertools
import os
import random
from datetime import datetime
from pathlib import Path

from asgi_admission import AdmissionMiddleware
from asgi_admission.simulation import batch
from asgi_admission.simulation.replay import PERMITS
from asgi_admission.simulation.traffic import Request

from .playback import ask

CARDS = {"A100": batch.A100, "H100": batch.H100}


@functools.cache
def _rows(name):
    with gzip.open(Path(__file__).parent / "traces" / f"{name}.csv.gz", "rt") as file:
        rows = [
            (datetime.fromisoformat(when[:26]).timestamp(), int(prompt), max(1, int(output)))
            for when, prompt, output in itertools.islice(csv.reader(file), 1, None)
        ]
    return [(b[0] - a[0], *b[1:]) for a, b in itertools.pairwise(rows)]


def trace(name, start=0.0):
    """Gaps, prompts and outputs from that share of the way in, round and round."""
    rows = _rows(name)
    return itertools.islice(itertools.cycle(rows), int(start * len(rows)), None)


def shuffled(name, seed=1):
    """The same rows in a random order, for work whose kind does not drift."""
    return itertools.cycle(random.Random(seed).sample(_rows(name), len(_rows(name))))


def spread(rows, rate, seconds, after=0.0, **fields):
    """The next rows with their own gaps, sped up to a mean of `rate` requests a second."""
    rows = list(itertools.islice(rows, round(rate * seconds)))
    scale = seconds / sum(gap for gap, _, _ in rows)
    times = itertools.accumulate((gap * scale for gap, _, _ in rows), initial=after)
    return [Request(at, *row[1:], **fields) for at, row in zip(times, rows, strict=False)]


def arrivals(name, rate, seconds, start=0.0, after=0.0, **fields):
    return spread(trace(name, start), rate, seconds, after, **fields)


def capacity(card, requests):
    """Requests and output tokens a second of a bare engine that is kept full of these."""
    return batch.capacity(card, ((each.prompt, each.output) for each in requests))


@functools.cache
def usual_capacity(card, name):
    """The same, for the whole trace."""
    return batch.capacity(card, (row[1:] for row in _rows(name)))


def at_load(card, name, load, seconds, start=0.0, **fields):
    """The stretch of a trace that is `load` times as much as the card can do in that time."""
    rate, _ = usual_capacity(card, name)
    for _ in range(2):  # the capacity depends on the stretch, and the stretch on the capacity
        rate, _ = capacity(card, arrivals(name, load * rate, seconds, start))
    return arrivals(name, load * rate, seconds, start, **fields)


def gated(engine, **settings):
    defaults = {"max_concurrent": PERMITS, "log": os.devnull, "drain_on_sigterm": False}
    return AdmissionMiddleware(engine, **defaults | settings)


async def flood(app, clients, rows, seconds, **fields):
    """Each client sends its next request when it has its answer, and all leave at the end."""
    loop, asked = asyncio.get_running_loop(), []
    end = loop.time() + seconds

    async def client():
        while (now := loop.time()) < end - 1e-6:
            asked.append(request := Request(now, *next(rows)[1:], patience=end - now, **fields))
            if (await ask(app, request)).refusal:
                await asyncio.sleep(1)

    await asyncio.gather(*(client() for _ in range(clients)))
    return asked
