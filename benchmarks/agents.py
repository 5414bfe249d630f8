"""Real coding agents' conversations, through the middleware and a modelled GPU, in virtual time."""

import argparse
import csv
import functools
import gzip
import itertools
import math
import os
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from asgi_admission.simulation.batch import Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.replay import Replay, default_limits
from asgi_admission.simulation.traffic import Turn, agent, chat_traffic, ended_between

from .peers.figures import print_table
from .playback import converse, in_virtual_time
from .replay import CARDS, gated

PLOT = Path(__file__).parents[1] / "docs" / "agents.svg"
_NODE = {"x-stainless-runtime": "node", "x-stainless-lang": "js", "x-stainless-timeout": 600}


@dataclass(frozen=True)
class Scene:
    agents: int
    card: str = "H100"
    cache: int = 1_000_000
    keeps: float = 1  # what the engine really keeps, as a share of what the gate is told
    scale: float = 1  # of the prompts
    longest_pause: float = 10
    reads_once: bool = False  # only the last turn of each conversation
    chats: float = 0  # a second
    own_tenants: bool = False
    client: dict = field(default_factory=dict)
    cache_wait: float | None = None
    # Set for all scenes at once, from the command line.
    stream: bool = True
    reports_cached: bool = True
    seconds: float = 3600
    seed: int = 0
    through_http: bool = True


SCENES = {
    "18 agents": Scene(18),
    "CACHE_WAIT=120s": Scene(18, cache_wait=120),
    "Leave after 100 s, undeclared": Scene(18, client={"silence": 100}),
    "30 with Node's headers": Scene(30, client={"silence": 300, "headers": _NODE}),
    "40 that declare 600 s": Scene(40, client={"silence": 600, "declares": 600}),
    "80 that declare 600 s": Scene(80, client={"silence": 600, "declares": 600}),
    "24 with pauses up to 300 s": Scene(24, longest_pause=300),
    "The same beside short chats": Scene(24, longest_pause=300, chats=0.5),
    "24 beside short chats": Scene(24, chats=0.5),
    "6, which fit": Scene(6),
    "12, which nearly fit": Scene(12),
    "14 with pauses up to 300 s": Scene(14, longest_pause=300),
    "Documents that are read once": Scene(18, reads_once=True),
    "The engine keeps nothing": Scene(18, keeps=0),
    "It keeps 0.6 of what it says": Scene(18, keeps=0.6),
    "It keeps 4 times that": Scene(18, keeps=4),
    "18, each a tenant": Scene(18, own_tenants=True),
    "A100, 420,000 tokens, 9": Scene(9, "A100", 420_000),
    "A quarter the length, 72": Scene(72, scale=0.25),
}


@functools.cache
def _conversations():
    with gzip.open(Path(__file__).parent / "traces" / "agents.csv.gz", "rt") as file:
        rows = [list(map(int, row)) for row in itertools.islice(csv.reader(file), 1, None)]
    return [
        [
            Turn(tools, pause, prompt, kept, output)
            for _, tools, pause, prompt, kept, output in turns
        ]
        for _, turns in itertools.groupby(rows, key=lambda row: row[0])
    ]


def _fitted(turns, scene):
    for turn in turns[-1:] if scene.reads_once else turns:
        tools, prompt, kept = (round(scene.scale * x) for x in (turn.tools, turn.prompt, turn.kept))
        yield Turn(tools, min(turn.pause, scene.longest_pause), prompt, kept, turn.output)


def _agents(scene):
    every = random.Random(scene.seed).sample(_conversations(), len(_conversations()))
    every = every if scene.seed else _conversations()
    numbered = list(enumerate(every * 4, 1))
    for place in range(scene.agents):
        own = {number: _fitted(turns, scene) for number, turns in numbered[place :: scene.agents]}
        tenant, fields = str(place) if scene.own_tenants else "all", dict(scene.client)
        if fields.get("headers") is _NODE and not scene.through_http:
            fields["declares"] = 300
        fields["headers"] = {"x-tenant": tenant, **fields.get("headers", {})}
        yield place, agent(own, stream=scene.stream, ticket={"tenant": tenant}, **fields)


def run(scene, is_gated, starts_warm_first=False):
    """Each agent's requests, and the chats."""
    keeps = round(scene.keeps * scene.cache)
    batch = Batch(CARDS[scene.card], 256, scene.cache, keeps, starts_warm_first)
    sent = [[] for _ in range(scene.agents)]
    chats = chat_traffic(scene.chats, scene.seconds) if scene.chats else []
    chats = [replace(each, stream=True) for each in chats]
    clients = [_noting(requests, sent[place]) for place, requests in _agents(scene)]
    clients += ([each] for each in chats)
    cache = {"cache_tokens": scene.cache, "cache_wait": scene.cache_wait}
    if scene.through_http:
        engine = SimulatedEngine(batch, scene.reports_cached, tokens_a_chunk=32)
        app = gated(engine, tenant_header="x-tenant", **cache) if is_gated else engine
        in_virtual_time(converse(app, clients, scene.seconds))
    else:
        limits = default_limits(**cache) if is_gated else None
        replay = Replay(batch, limits, scene.reports_cached)
        for client in clients:
            replay.add(client)
        replay.run(scene.seconds)
    return sent, chats


def _noting(requests, sent):
    for request in requests:
        sent.append(request)
        yield request


def figures(scene, is_gated, starts_warm_first=False):
    by_agent, chats = run(scene, is_gated, starts_warm_first)
    start, end = scene.seconds / 4, scene.seconds
    served = [ended_between(requests, start, end) for requests in by_agent]
    turns = [each for requests in served for each in requests]
    waits = [each.first_token_at - each.at for each in turns]
    failed = [each for requests in by_agent for each in requests[:-1] if not each.was_served]
    chat_waits = [each.first_token_at - each.at for each in ended_between(chats, start, end)]
    return {
        "turns": len(turns) * 3600 / (end - start),
        "cached": sum(each.cached for each in turns) / sum(each.prompt for each in turns),
        "median": statistics.median(waits),
        "longest": max(waits),
        "slowest": min(map(len, served)),
        "failed": len(failed),
        "failed late": sum(each.at > start for each in failed),
        "chats": statistics.quantiles(chat_waits, n=10)[-1] if chats else math.nan,
    }


def row(name, scene):
    bare, ours = figures(scene, False), figures(scene, True)

    def both(key, form):
        return f"{bare[key]:{form}}, {ours[key]:{form}}"

    return {
        "Work (bare, ours)": name,
        "Turns an hour": both("turns", ",.0f"),
        "Ratio": f"{ours['turns'] / bare['turns']:.2f}",
        "Cached": both("cached", ".0%"),
        "Median first token, s": both("median", ".1f"),
        "Longest": both("longest", ".0f"),
        "Slowest agent's turns": both("slowest", "d"),
        "Failed": both("failed", "d"),
        "After the warm-up": both("failed late", "d"),
        "Chats' p90, s": both("chats", ".1f") if scene.chats else "",
    }


def _turns(scene, how):
    return figures(scene, how == "ours", how == "warm first")["turns"]


def plot(pool, common):
    from .plots import draw_agents

    counts = (4, 8, 10, 12, 14, 18, 24, 32)
    lines = {
        how: dict(zip(counts, pool.map(_turns, scenes, itertools.repeat(how)), strict=True))
        for how in ("ours", "warm first", "bare")
        if (scenes := [Scene(count, **common) for count in counts])
    }
    cells = ([how, *(f"{turns:,.0f}" for turns in line.values())] for how, line in lines.items())
    print_table("Turns an hour", ["Agents", *map(str, counts)], cells)
    draw_agents(lines, PLOT)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.agents", description=__doc__)
    parser.add_argument("scenes", nargs="*", help="only those whose names begin so")
    parser.add_argument("--plain", dest="stream", action="store_false", help="no streams")
    parser.add_argument("--unreported", dest="reports_cached", action="store_false")
    parser.add_argument("--gate-only", dest="through_http", action="store_false", help="quicker")
    parser.add_argument("--seed", type=int, default=0, help="to shuffle the conversations")
    parser.add_argument("--plot", action="store_true", help=f"draw {PLOT}; needs matplotlib")
    common = vars(parser.parse_args())
    beginnings, plots = tuple(common.pop("scenes") or [""]), common.pop("plot")
    for name in [name for name in os.environ if name.startswith("ADMISSION_")]:
        del os.environ[name]
    with ProcessPoolExecutor(2) as pool:
        if plots:
            return plot(pool, common)
        names = [name for name in SCENES if name.startswith(beginnings)]
        rows = list(pool.map(row, names, (replace(SCENES[name], **common) for name in names)))
        return print_table(__doc__, list(rows[0]), (list(each.values()) for each in rows))


if __name__ == "__main__":
    main()
