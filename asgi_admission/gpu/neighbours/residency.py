"""Joins the driver's figures for each process to the consumers. A process has one owner."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ..device import Sample
from .kinds import Look
from .processes import lineage


@dataclass(frozen=True, slots=True)
class Residency:
    bytes: int | None
    reason: str | None = None  # why it is unknown


class Attribution:
    def __init__(self, looks: Mapping[str, Look], sample: Sample | None) -> None:
        self._looks = looks
        self._ours = frozenset(lineage(os.getpid()))
        self._held: dict[str, list[int | None]] = {name: [] for name in looks}
        self._counted_for: dict[str, str] = {}
        self._unlisted: list[int | None] = []
        self._no_figures: str | None = None
        if sample is None:
            self._no_figures = "the device cannot be read"
        elif sample.processes is None:
            self._no_figures = sample.why_no_processes or "there are no figures for each process"
        else:
            lineages = {pid: lineage(pid) for pid in sample.processes}
            if lineages and not any(lineages.values()):
                self._no_figures = (
                    "the driver's PIDs cannot be seen from here, as happens in a container"
                )
            for pid, held in sample.processes.items():
                self._assign(lineages[pid], held)

    def of(self, name: str) -> Residency:
        look, held = self._looks[name], self._held[name]
        if look.failure:
            return Residency(None, look.failure)
        if look.reported is None and self._is_this_server(look):
            return Residency(None, "it is this server, or what started it")
        if name in self._counted_for and not held:
            return Residency(None, f"its memory is counted for {self._counted_for[name]}")
        if look.reported is not None:
            return Residency(look.reported)
        if look.processes.not_running:
            return Residency(0)
        if unknown := (None if held else look.processes.doubt) or self._no_figures:
            return Residency(None, unknown)
        if None in held:
            return Residency(None, "the driver gives no figure for its process")
        return Residency(sum(filter(None, held)))

    def not_reclaimable(self) -> int | None:
        if self._no_figures or None in self._unlisted:
            return None
        unlisted = sum(filter(None, self._unlisted))
        for name, look in self._looks.items():
            if unlisted and look.processes.doubt and not self._held[name]:
                # Its processes were not found, so they may be among these.
                if look.reported is None:
                    return None
                unlisted = max(unlisted - look.reported, 0)
        return unlisted

    def _is_this_server(self, look: Look) -> bool:
        return not self._ours.isdisjoint(look.processes.pids)

    def _assign(self, family: list[int], held: int | None) -> None:
        is_ours = os.getpid() in family
        if is_ours:  # a consumer that this server started is still a consumer
            family = family[: family.index(os.getpid())]
        claimants = [
            name
            for pid in family
            for name, look in self._looks.items()
            if pid in look.processes.pids and not self._is_this_server(look)
        ]
        # The nearest ancestor wins, but one that reports its own figure has counted this already.
        claimants.sort(key=lambda name: self._looks[name].reported is None)
        if claimants:
            owner = claimants[0]
            self._held[owner].append(held)
            self._counted_for.update({name: owner for name in claimants if name != owner})
        elif not is_ours:
            self._unlisted.append(held)
