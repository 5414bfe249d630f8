"""Ends one `await` of a task, and no more. A cancel scope does the same, but has to be entered
beforehand, which would cost more than all else that we do for a chunk."""

import asyncio
import sys
from typing import Any

from msgspec import Struct


class Interrupts(Struct, kw_only=True, eq=False):
    _interrupted: tuple[asyncio.Task[Any], ...] = ()

    def _interrupt(self, task: asyncio.Task[Any]) -> None:
        if task not in self._interrupted and task.cancel():
            self._interrupted += (task,)

    def _take_back(self, task: asyncio.Task[Any], earlier_cancels: int = 0) -> bool:
        """After the `await`, however it ended: whether we, and only we, had cancelled it."""
        tasks = self._interrupted
        if task not in tasks:
            return False
        self._interrupted = () if len(tasks) == 1 else tuple(t for t in tasks if t is not task)
        return sys.version_info < (3, 11) or task.uncancel() <= earlier_cancels


if sys.version_info >= (3, 11):
    cancels_of = asyncio.Task.cancelling
else:

    def cancels_of(task: asyncio.Task[Any]) -> int:
        return 0
