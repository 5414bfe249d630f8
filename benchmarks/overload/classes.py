"""Chat beside a batch job, and beside tenants that flood."""

import asyncio
import functools
import math
from dataclasses import replace

from asgi_admission.simulation.batch import Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.replay import PERMITS
from asgi_admission.simulation.traffic import ended_between, tokens_a_second

from ..playback import in_virtual_time, play
from ..replay import CARDS, arrivals, flood, gated, shuffled, spread, usual_capacity
from .baselines import highest_cap, served

SECONDS, WARM_UP = 360, 60
CHAT_LOAD, TIDE = 0.2, 0.7
CLIENTS = 600
_RUN_OUT = 40  # the other work goes on while the last chats end
_FLEX = {"service_tier": "flex"}
_WEIGHTS = {"gold": 4, "silver": 2, "bronze": 1}


def _chat(card, seconds, after=0, load=CHAT_LOAD):
    rate, _ = usual_capacity(card, "conv")
    return arrivals("conv", load * rate, seconds, 0.05, after, stream=True)


def _tide(card, load):
    """Bunches the arrivals, so that their rate rises and falls by `TIDE`, twice."""
    turn = 4 * math.pi / SECONDS

    def moved(even):
        at = even
        for _ in range(30):
            at = even + TIDE * math.sin(turn * at) / turn
        return at

    return [replace(each, at=moved(each.at)) for each in _chat(card, SECONDS, load=load)]


def _settings(ttft, tpot, **batch):
    batch = {"service_tiers": ["flex"], "priority": 10, "queue_timeout": "1h", **batch}
    return {"classes": {"batch": batch, "default": {"ttft_target": ttft, "tpot_target": tpot}}}


def beside_a_job(card, chats, seconds, ttft, tpot, permits=PERMITS, **batch):
    """The chats and the job's requests, through the middleware."""

    async def run():
        app = gated(
            SimulatedEngine(Batch(card)), max_concurrent=permits, **_settings(ttft, tpot, **batch)
        )
        job = flood(app, CLIENTS, shuffled("conv"), seconds, body=_FLEX)
        return [each for some in await asyncio.gather(play(app, chats), job) for each in some]

    return in_virtual_time(run())


def _within(chats, played, since, *targets):
    good = sum(each.stream and each.at >= since and each.is_within(*targets) for each in played)
    return good / sum(each.at >= since for each in chats)


def _job_rate(played, start, end):
    return tokens_a_second((each for each in played if not each.stream), start, end, True)


def _case(card, ttft, tpot, preemptible=False):
    return {"Case": f"{card}, {ttft:g} s, {tpot * 1000:g} ms" + ", preemptible" * preemptible}


def batch(card, ttft, tpot, preemptible=False, load=CHAT_LOAD):
    """A tide of chat beside a job. Chats within both targets, and the job's tokens a second."""
    row, card = _case(card, ttft, tpot, preemptible), CARDS[card]
    row["Case"] += f", chat at {load:g}x"
    chats, end = _tide(card, load), SECONDS + _RUN_OUT

    def figures(played):
        return _within(chats, played, WARM_UP, ttft, tpot), _job_rate(played, WARM_UP, SECONDS)

    @functools.cache
    def capped(cap):
        return figures(served(card, chats, end, job=(shuffled("conv"), cap)))

    cap = highest_cap(lambda cap: capped(cap)[0] >= 0.99)
    played = beside_a_job(card, chats, end, ttft, tpot, preemptible=preemptible)
    within, rate = figures(played)
    return row | {
        "Chats, bare": capped(CLIENTS)[0],
        "Best cap": str(cap),
        "Its chats": capped(cap)[0],
        "Its job": f"{capped(cap)[1]:,.0f}",
        "Our chats": within,
        "From cold": _within(chats, played, 0, ttft, tpot),
        "Our job": f"{rate:,.0f}",
        "Ratio": f"{rate / capped(cap)[1]:.2f}" if cap else "",
    }


def lull(card, ttft, tpot, preemptible=False, permits=PERMITS):
    """Chat for 30 s, none for 150 s, and chat again. The job's rate is that of the last 90 s."""
    row, card = _case(card, ttft, tpot, preemptible), CARDS[card]
    row["Case"] += f", {permits} permits"
    back, end = 180, 180 + 90 + _RUN_OUT
    chats = _chat(card, 30) + _chat(card, 90, after=back)
    played = beside_a_job(card, chats, end, ttft, tpot, permits, preemptible=preemptible)
    bare = served(card, [], back, job=(shuffled("conv"), CLIENTS))
    returned = [each for each in played if each.stream and each.at >= back]
    missed = [each.at - back for each in returned if not each.is_within(ttft, tpot)]
    on_target = [each.is_within(ttft, tpot) for each in returned]
    first = next((i for i in range(len(returned) - 19) if all(on_target[i : i + 20])), None)
    return row | {
        "Job, of a bare engine's": _job_rate(played, 90, back) / _job_rate(bare, 90, back),
        "20 in a row on target from": "never"
        if first is None
        else f"{returned[first].at - back:.1f} s",
        "Chats that missed": f"{len(missed)} of {len(returned)}",
        "Longest to a first token": f"{max(r.first_token_at - r.at for r in returned):.1f} s"
        if all(each.was_served for each in returned)
        else "some refused",
    }


def tenants(card, ttft, tpot):
    """Weights of 4, 2 and 1 flood one class beside chat, at 2x. Shares of weighted tokens."""
    row, card = _case(card, ttft, tpot), CARDS[card]
    seconds, (rate, _) = 480, usual_capacity(card, "conv")
    chats, end = _chat(card, seconds - _RUN_OUT), seconds
    requests = list(chats)
    for seed, name in enumerate(_WEIGHTS):
        fields = {"headers": {"x-tenant": name}, "body": _FLEX}
        requests += spread(shuffled("conv", seed), rate * (2 - CHAT_LOAD) / 3, end, **fields)
    settings = _settings(ttft, tpot, policy="fair") | {"tenant_header": "x-tenant"}
    settings["tenants"] = {name: {"weight": weight} for name, weight in _WEIGHTS.items()}
    played = in_virtual_time(play(gated(SimulatedEngine(Batch(card)), **settings), requests, end))
    got = dict.fromkeys(_WEIGHTS, 0)
    for each in ended_between(played, WARM_UP, end):
        if not each.stream:
            got[each.headers["x-tenant"]] += each.prompt + 2 * each.output
    shares = {weight: got[name] / sum(got.values()) for name, weight in _WEIGHTS.items()}
    row |= {f"Weight {weight}": share for weight, share in shares.items()}
    return row | {
        "Furthest from its due": max(abs(s * sum(shares) / w - 1) for w, s in shares.items()),
        "Chats on target": _within(chats, played, WARM_UP, ttft, tpot),
        "From cold": _within(chats, played, 0, ttft, tpot),
    }
