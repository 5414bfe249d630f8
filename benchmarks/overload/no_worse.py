"""Traffic that is under capacity, where the gate should do no harm. It is driven without HTTP."""

import math
import random
import statistics
from dataclasses import replace

from asgi_admission.simulation import batch
from asgi_admission.simulation.replay import default_limits, replay
from asgi_admission.simulation.traffic import Request

from ..replay import CARDS, shuffled, usual_capacity

SECONDS, SPIKE = 300, 45


def _poisson(rows, rate, start, end, rng, length=1, **fields):
    while (start := start + rng.expovariate(rate)) < end:
        _, prompt, output = next(rows)
        yield Request(start, prompt, math.ceil(length * output), **fields)


def _drawn(seed):
    """Steady traffic, for half of the seeds after a spike of three times the capacity."""
    rng, rows = random.Random(seed), shuffled(trace := ("conv", "conv", "code")[seed % 3], seed)
    card, load = rng.choice(list(CARDS)), rng.uniform(0.2, 0.9)
    length, patience = rng.choice((0.5, 1, 1, 2)), rng.choice((5, 10, 15, 30, 60))
    stream, declares, has_spike = (rng.random() < share for share in (0.3, 0.3, 0.5))
    sizes = [
        (prompt, math.ceil(length * out))
        for _, (_, prompt, out) in zip(range(2000), rows, strict=False)
    ]
    most, _ = batch.capacity(CARDS[card], sizes)
    fields = {
        "patience": patience,
        "stream": stream,
        "declares": patience if declares else math.inf,
    }
    requests = list(_poisson(rows, load * most, 0, SECONDS, rng, length, **fields))
    if has_spike:
        requests += _poisson(rows, (3 - load) * most, 30, 30 + SPIKE, rng, length, **fields)
    notes = {"streams": stream, "declared": declares, "after a spike": has_spike}
    name = f"{card}, {trace}, {load:.2f}x, replies x{length}, {patience} s"
    name += "".join(f", {note}" for note, applies in notes.items() if applies)
    return name, card, requests, (30 + SPIKE) * has_spike


def _two_slow_replies():
    rng, rows = random.Random(1), shuffled("conv")
    slow = [Request(at, 500, 4000, patience=30) for at in (0, 1)]
    burst = [Request(35 + rng.random(), *next(rows)[1:], patience=60) for _ in range(200)]
    return "A100, two replies outlast 30 s, then 200 at once", "A100", slow + burst, 35


def _long_replies_miss():
    rate = 0.6 * usual_capacity(CARDS["A100"], "conv")[0]
    requests = _poisson(shuffled("conv"), rate, 0, SECONDS, random.Random(1), patience=15)
    return "A100, conv, 0.60x, 15 s", "A100", list(requests), 0


def _one_impatient_key():
    rng, rows, key = random.Random(1), shuffled("conv"), {"ticket": {"tenant": "impatient"}}
    chats = _poisson(rows, 1, 0, SECONDS, rng, patience=60)
    dropped = (Request(at / 10, 100, 2000, patience=10, **key) for at in range(10 * SECONDS))
    stray = Request(60, 100, 2000, patience=1, ticket={"tenant": "stray"})
    name = "A100, light chat beside a key that drops each request"
    return name, "A100", [*chats, *dropped, stray], 0


_CHOSEN = {
    each.__name__: each for each in (_two_slow_replies, _long_replies_miss, _one_impatient_key)
}
CASES = [(each,) for each in (*_CHOSEN, *range(60))]


def play(card, requests, is_gated, until=math.inf):
    limits = default_limits() if is_gated else None
    return replay(batch.Batch(CARDS[card]), limits, ([replace(r)] for r in requests), until)


def _figures(card, requests, since, is_gated):
    played = [r for r in play(card, requests, is_gated) if r.at >= since and not r.ticket]
    seconds = [each.ended_at - each.at for each in played if each.was_served]
    return len(seconds) / len(played), statistics.quantiles([*seconds, 0, 0], n=10)[-1]


def no_worse(case):
    """No worse than bare, under capacity: requests served, and the p90 of their latency."""
    name, *scene = _CHOSEN[case]() if case in _CHOSEN else _drawn(case)
    (bare, bare_p90), (ours, our_p90) = (_figures(*scene, is_gated) for is_gated in (False, True))
    return {
        "Case": name,
        "Bare": bare,
        "Ours": ours,
        "Points": f"{100 * (ours - bare):+.1f}",
        "p90, bare": f"{bare_p90:.1f} s",
        "Ratio": f"{our_p90 / bare_p90:.2f}",
    }


def worst(rows):
    """The chosen cases, and of those that were drawn the three worst by each measure."""
    chosen, drawn = rows[: len(_CHOSEN)], rows[len(_CHOSEN) :]
    fewest = sorted(drawn, key=lambda row: float(row["Points"]))[:3]
    slowest = sorted(drawn, key=lambda row: -float(row["Ratio"]))[:3]
    worse = sum(float(row["Points"]) < -1 or float(row["Ratio"]) > 1.15 for row in drawn)
    print(f"\n{worse} of {len(drawn)} drawn cases lose over a point, or have over 1.15 x the p90.")
    return [*chosen, *fewest, *(row for row in slowest if row not in fewest)]
