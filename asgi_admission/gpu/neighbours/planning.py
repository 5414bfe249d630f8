"""Whom to evict. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...config.units import folded
from .survey import Seen, Snapshot


@dataclass(frozen=True, slots=True)
class Plan:
    evict: tuple[str, ...] = ()
    reason: str | None = None  # why nobody is evicted although memory is missing


def choose(
    snapshot: Snapshot, missing: int, holder: str, leases: Collection[str], cooling: Collection[str]
) -> Plan:
    if missing <= 0:
        return Plan()
    idle: dict[str, int] = {}
    spared: list[str] = []
    for name, seen in sorted(snapshot.consumers.items(), key=lambda item: item[1].idle_since or 0):
        held = seen.residency.bytes
        if held is None:
            spared.append(f"what {name} holds is unknown ({seen.residency.reason})")
        elif held and (why := _why_spared(seen, holder, leases, cooling)):
            spared.append(f"{name} holds {_amount(held)} but {why}")
        elif held:
            idle[name] = held
    if evict := _fewest(idle, missing):
        return Plan(evict)
    if snapshot.not_reclaimable:
        spared.append(f"processes that are not listed hold {_amount(snapshot.not_reclaimable)}")
    offer = "no consumer can be evicted"
    if idle:
        offer = f"evicting {', '.join(idle)} would free only {_amount(sum(idle.values()))}"
    return Plan(reason="; ".join([f"{_amount(missing)} is missing, and {offer}", *spared]) + ".")


def _why_spared(
    seen: Seen, holder: str, leases: Collection[str], cooling: Collection[str]
) -> str | None:
    name = folded(seen.consumer.name)
    if name == folded(holder):
        return "is the one that asks"
    if name in map(folded, leases):
        return "has a lease"
    if folded(holder) in seen.consumer.can_coexist_with:
        return f"may coexist with {holder}"
    if seen.look.busy_failure:
        return f"may be busy ({seen.look.busy_failure})"
    if seen.look.busy:
        return "is busy"
    if seen.consumer.name in cooling:
        return "is cooling down after an eviction"
    return None


def _fewest(idle: Mapping[str, int], missing: int) -> tuple[str, ...]:
    """Of the smallest sets that are enough, the one that comes first in the order of `idle`."""
    sizes = list(idle.values())

    def most(count: int, start: int) -> int:
        return sum(sorted(sizes[start:], reverse=True)[:count])

    count = next((n for n in range(1, len(sizes) + 1) if most(n, 0) >= missing), 0)
    chosen: list[str] = []
    for place, (name, size) in enumerate(idle.items()):
        if len(chosen) < count and size + most(count - len(chosen) - 1, place + 1) >= missing:
            chosen.append(name)
            missing -= size
    return tuple(chosen)


def _amount(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,} B"
