"""One kind of client: overload, latency targets, patient clients, and sudden changes."""

import asyncio
import statistics
from dataclasses import replace

from asgi_admission.simulation.batch import Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.traffic import ended_between, tokens_a_second

from ..playback import in_virtual_time, play
from ..replay import CARDS, at_load, capacity, gated, shuffled, spread, usual_capacity
from .baselines import best_fixed, served

SECONDS, WARM_UP = 240, 90
PATIENCE = 45
TTFT, TPOT = 2, 0.06
_TARGETS = {"ttft_target": TTFT, "tpot_target": TPOT}
_INTERVAL = 15  # over which the number that run is averaged
_SETTLED = 0.2


def ours(card, requests, until=float("inf"), **settings):
    return in_virtual_time(play(gated(SimulatedEngine(Batch(card)), **settings), requests, until))


def _share_of_capacity(card, requests, start, end):
    """Makes a score. The capacity is that for the very requests that arrive in the window."""
    _, most = capacity(card, [each for each in requests if start <= each.at < end])
    return lambda played: tokens_a_second(played, start, end) / most


def _on_target(played):
    return [each for each in played if each.is_within(TTFT, TPOT)]


def overload(card, trace, load, patience=PATIENCE, start=0.0):
    """Plain requests whose clients give up. Output tokens delivered in time, of capacity."""
    row = {"Case": f"{card}, {trace}, {load:g}x"}
    row["Case"] += f", {patience} s" * (patience != PATIENCE) + f", from {start:.0%}" * bool(start)
    card, warm_up = CARDS[card], max(WARM_UP, 3 * patience)
    end = warm_up + SECONDS - WARM_UP
    requests = at_load(card, trace, load, end, start, patience=patience)
    warm, cold = (_share_of_capacity(card, requests, since, end) for since in (warm_up, 0))
    best, limit, timeout = best_fixed(card, requests, end, warm, patience)
    declaring = [replace(each, headers={"x-stainless-read-timeout": patience}) for each in requests]
    runs = {
        "Bare": served(card, requests, end),
        "Best fixed": served(card, requests, end, limit, timeout),
        "Ours": ours(card, requests, end),
        "Ours, declared": ours(card, declaring, end),
    }
    row |= {name: warm(played) for name, played in runs.items()}
    row["The same four from cold"] = ", ".join(f"{cold(played):.0%}" for played in runs.values())
    return row | {"Best fixed": best, "Its limit, timeout": f"{limit}, {timeout:.2g} s"}


def targets(card, trace, load=2):
    """Streams with targets of 2 s and 60 ms. Tokens of requests that meet both, of capacity."""
    row, card = {"Case": f"{card}, {trace}, {load:g}x"}, CARDS[card]
    requests = at_load(card, trace, load, SECONDS, stream=True)
    warm, cold = (_share_of_capacity(card, requests, since, SECONDS) for since in (WARM_UP, 0))
    best, limit, timeout = best_fixed(card, requests, SECONDS, lambda p: warm(_on_target(p)), TTFT)
    fixed = _on_target(served(card, requests, SECONDS, limit, timeout))
    played = ours(card, requests, SECONDS, **_TARGETS)
    offered = [each for each in played if each.at >= WARM_UP]
    started = [each for each in offered if each.first_token_at]
    prompts = (statistics.mean(each.prompt for each in some) for some in (started, offered))
    good = _on_target(played)
    return row | {
        "Bare": warm(_on_target(served(card, requests, SECONDS))),
        "Best fixed": best,
        "Ours": warm(good),
        "Ratio": f"{warm(good) / best:.2f}",
        "From cold": f"{cold(good) / cold(fixed):.2f}",
        "Served on target": len(ended_between(good, WARM_UP, SECONDS))
        / len(ended_between(played, WARM_UP, SECONDS)),
        "Mean prompt served, offered": "{:,.0f}, {:,.0f}".format(*prompts),
        "Fixed limit, timeout": f"{limit}, {timeout:.2g} s",
    }


def patient(card, trace, load, seconds):
    """Clients that wait for 600 s and say so, as OpenAI's does. Latency beside a bare engine's."""
    row, card = {"Case": f"{card}, {trace}, {load:g}x, {seconds} s"}, CARDS[card]
    headers = {"x-stainless-read-timeout": 600}
    requests = at_load(card, trace, load, seconds, patience=600, headers=headers)
    runs = [each for each in ours(card, requests) if each.was_served], served(card, requests)
    with_us, bare = (statistics.quantiles([r.ended_at - r.at for r in p], n=100) for p in runs)
    row["Served"] = f"{len(runs[0]):,} of {len(requests):,}"
    for name, place in (("Median", 49), ("p99", 98)):
        row[f"{name}, bare"] = f"{bare[place]:.1f} s"
        row[f"{name}, ratio"] = f"{with_us[place] / bare[place]:.2f}"
    return row


def changes(card, what, times, streams=False):
    """The load or the engine's speed changes after 150 s, between twice and four times capacity."""
    kind = "targets" if streams else "plain"
    row, card = {"Case": f"{card}, {kind}, {what} x{times:g}"}, CARDS[card]
    change, end, rows = 150, 360, shuffled("conv")
    rate, most_tokens = usual_capacity(card, "conv")
    speed, growth = (times, 1) if what == "speed" else (1, times)
    rate *= 2 if growth > speed else 4
    fields = {"stream": True} if streams else {"patience": PATIENCE}
    requests = spread(rows, rate, change, **fields)
    requests += spread(rows, rate * growth, end - change, change, **fields)
    engine, inside, samples = SimulatedEngine(Batch(card)), set(), []

    async def counted(scope, receive, send):
        inside.add(send)
        try:
            await engine(scope, receive, send)
        finally:
            inside.remove(send)

    async def watch():
        for second in range(end):
            engine.batch.speed = speed if second >= change else 1
            await asyncio.sleep(1)
            samples.append(len(inside))

    async def run():
        app = gated(counted, **_TARGETS if streams else {})
        return (await asyncio.gather(play(app, requests, end), watch()))[0]

    played = in_virtual_time(run())
    good = _on_target(played) if streams else played
    final = statistics.mean(samples[-90:])
    means = {t: statistics.mean(samples[t : t + _INTERVAL]) for t in range(change, end, _INTERVAL)}
    unsettled = [t + _INTERVAL for t, mean in means.items() if abs(mean / final - 1) > _SETTLED]
    later = [mean for t, mean in means.items() if t >= change + 60]
    return row | {
        "Running before": f"{statistics.mean(samples[change - 30 : change]):.0f}",
        "After a minute": f"{min(later):.0f} to {max(later):.0f}",
        "Settled in": f"{max(unsettled, default=change) - change} s",
        "Delivered before": tokens_a_second(good, WARM_UP, change) / most_tokens,
        "In that minute": tokens_a_second(good, change, change + 60) / most_tokens / speed,
        "Later": tokens_a_second(good, change + 60, end) / most_tokens / speed,
    }
