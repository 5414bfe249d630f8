"""Ends one `await` of a task, and no more. A cancel scope does the same, but has to be entered
beforehand, which would cost more than all else that we do for a chunk."""

import asyncio
import sys
from typing import Any

from msgspec import Struct

COUNTS_CANCELS = sys.version_info >= (3, 11)  # else ours cannot be told from another at once


def cancels_of(task: Any) -> int:
    return task.cancelling() if COUNTS_CANCELS else 0


class Interrupts(Struct, kw_only=True, eq=False):
    _interrupted: dict[asyncio.Task[Any], int] = {}  # to the cancels that are none of this wait's

    def _interrupt(self, task: asyncio.Task[Any], earlier_cancels: int) -> None:
        if task not in self._interrupted and task.cancel():
            self._interrupted[task] = earlier_cancels

    def take_back(self, task: Any) -> bool:
        """After the `await`, however it ended: whether we, and only we, had cancelled it."""
        earlier_cancels = self._interrupted.pop(task, None)
        if earlier_cancels is None:
            return False
        return not COUNTS_CANCELS or task.uncancel() <= earlier_cancels
