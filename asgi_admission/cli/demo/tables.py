"""An overload and agents, at the real gate and a modelled GPU, in virtual time."""

import random
from collections.abc import Iterable, Iterator

from ...simulation.batch import A100, Batch, capacity
from ...simulation.replay import default_limits, replay
from ...simulation.traffic import Request, Turn, agent, chat_traffic, ended_between, tokens_a_second

_SERVERS = {"Bare engine": False, "With the middleware": True}
_SECONDS, _INTERVAL, _PATIENCE = 180, 30, 30
_AGENTS, _MINUTES = (3, 6, 9, 12), 15


def _play(clients: Iterable[Iterable[Request]], is_gated: bool, seconds: float) -> list[Request]:
    batch = Batch(A100)
    limits = default_limits(cache_tokens=batch.cache_tokens) if is_gated else None
    return replay(batch, limits, clients, seconds)


def _print_row(name: str, cells: Iterable[str]) -> None:
    print(f"  {name:21}" + "".join(cell.rjust(8) for cell in cells), flush=True)


def show_overload() -> None:
    sizes = [(each.prompt, each.output) for each in chat_traffic(rate=1, seconds=2000)]
    most_requests, most_tokens = capacity(A100, sizes)
    starts = range(0, _SECONDS, _INTERVAL)
    print(f"# A modelled A100 gets twice the chat that it can serve, for {_SECONDS} s (sped up).")
    print(f"# Clients give up after {_PATIENCE} s. Tokens that reach them in time, of capacity:\n")
    _print_row("", (f"{start + _INTERVAL} s" for start in starts))
    for name, is_gated in _SERVERS.items():
        requests = chat_traffic(2 * most_requests, _SECONDS, _PATIENCE)
        played = _play(([each] for each in requests), is_gated, _SECONDS)
        rates = (tokens_a_second(played, start, start + _INTERVAL) for start in starts)
        _print_row(name, (f"{rate / most_tokens:.0%}" for rate in rates))
    print("\n# Each request that runs slows the others, until replies end after their clients have")
    print("# left. The middleware notices, and runs only as many as can end in time.\n")


def _conversation(seed: int) -> Iterator[Turn]:
    rng, prompt = random.Random(seed), 0
    for _ in range(40):
        kept, prompt = prompt, (prompt or rng.randint(40_000, 55_000)) + rng.randint(200, 1000)
        yield Turn(0, rng.uniform(0, 6), prompt, kept, rng.randint(50, 300))


def show_agents() -> None:
    print("# Now agents, which send about 60,000 tokens of history with each turn.")
    print("# Turns a minute, by the number of agents:\n")
    _print_row("", map(str, _AGENTS))
    for name, is_gated in _SERVERS.items():
        _print_row(name, (f"{_turns_a_minute(count, is_gated):.0f}" for count in _AGENTS))
    print("\n# Past what the prefix cache holds, each history evicts the one that is needed next.")
    print("# The middleware lets as many conversations run as fit, and the others take turns.\n")


def _turns_a_minute(agents: int, is_gated: bool) -> float:
    numbers = (range(first, 100 * agents, agents) for first in range(1, agents + 1))
    clients = (agent({n: _conversation(n) for n in own}, stream=True) for own in numbers)
    seconds = 60 * _MINUTES
    return len(ended_between(_play(clients, is_gated, seconds), 0, seconds)) / _MINUTES
