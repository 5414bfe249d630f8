"""Ends one `await` of a task, and no more. A cancel scope does the same, but has to be entered
beforehand, which would cost more than all else that we do for a chunk."""

import asyncio
import sys
from typing import Any


class Interrupts:
    __slots__ = ("_tasks",)

    def __init__(self) -> None:
        self._tasks: tuple[asyncio.Task[Any], ...] = ()

    def send_to(self, task: asyncio.Task[Any]) -> None:
        if task not in self._tasks and task.cancel():
            self._tasks += (task,)

    def take_back(self, task: asyncio.Task[Any]) -> bool:
        """After the `await`, however it ended: whether we, and only we, had cancelled it."""
        if task not in self._tasks:
            return False
        self._tasks = tuple(other for other in self._tasks if other is not task)
        return sys.version_info < (3, 11) or task.uncancel() == 0
