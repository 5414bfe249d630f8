"""Whose a PID is, found by walking up from it: listing our children would scan every process."""

import enum
import os
from collections.abc import Iterable, Mapping

import psutil

_DEEPEST_FAMILY = 64  # a PID that is reused during the walk could make it a circle


class Owner(enum.Enum):
    OURS = enum.auto()  # this process or a descendant
    STRANGER = enum.auto()
    UNKNOWN = enum.auto()  # no such process here: in a container it may be ours, by its host PID


class Owners:
    def __init__(self) -> None:
        self._known: dict[int, Owner] = {}

    def of(self, pids: Iterable[int]) -> Mapping[int, Owner]:
        """An answer is kept for as long as its PID is asked about each time."""
        self._known = {pid: self._known.get(pid) or _owner(pid) for pid in pids}
        return self._known


def _owner(pid: int) -> Owner:
    ancestor = pid
    for _ in range(_DEEPEST_FAMILY):
        if ancestor == os.getpid():
            return Owner.OURS
        try:
            ancestor = psutil.Process(ancestor).ppid()
        except psutil.Error:
            return Owner.UNKNOWN if ancestor == pid else Owner.STRANGER
        if ancestor == 0:
            break
    return Owner.STRANGER
