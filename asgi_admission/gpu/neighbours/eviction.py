"""One eviction: tell a consumer to let go, then watch until the memory is really free."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .calls import Deadline, TimedOut, ask_in_background
from .kinds import Kind
from .survey import Snapshot, Survey

_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25
# An unloaded process keeps its CUDA context, so not all that it held comes back. Once this share
# has, and no more has come for a tenth of the bound, it is done.
_MOST = 0.5


@dataclass(frozen=True, slots=True)
class Outcome:
    result: str  # freed, unchanged, failed, timeout or interrupted
    detail: str | None
    after: Snapshot


def evict(
    kind: Kind, survey: Survey, missing: Callable[[], int], bound: float, closed: threading.Event
) -> Outcome:
    name, before, deadline = kind.consumer.name, survey.snapshot, Deadline(bound)
    held = before.consumers[name].residency.bytes or 0
    # In the background, because the memory may come free long before the call returns.
    call = ask_in_background(lambda: kind.unload(deadline))
    pause, most_gained, gained_at = _FIRST_POLL_SECONDS, 0, time.monotonic()
    while True:
        closed.wait(min(pause, deadline.left))
        pause = min(pause * 2, _LAST_POLL_SECONDS)
        answered = call.done()
        error = call.exception() if answered else None
        fits = missing() <= 0  # first, so that the figures logged are no older than the verdict
        after = survey.refresh(only=name)
        gained = _gained(name, before, after, fits)
        if gained > most_gained:
            most_gained, gained_at = gained, time.monotonic()
        settled = gained >= held * _MOST and time.monotonic() - gained_at >= bound / 10
        is_done = gained > 0 and (fits or gained >= held or settled)
        # One that unloads by exiting may not answer first.
        refused = error and not after.consumers[name].look.processes.not_running
        if is_done or refused or deadline.passed or closed.is_set():
            break
    if gained > 0:
        return Outcome("freed", None, after)
    if error and not isinstance(error, TimedOut):
        return Outcome("failed", str(error), after)
    if closed.is_set():
        return Outcome("interrupted", "this server is shutting down", after)
    if error or not answered:
        return Outcome("timeout", str(TimedOut()), after)
    return Outcome("unchanged", "it agreed, but no memory came free in time", after)


def _gained(name: str, before: Snapshot, after: Snapshot, fits: bool) -> int:
    """Both must show it: a consumer's figure can fall early, and a stranger can free memory."""
    held, holds = (each.consumers[name].residency.bytes or 0 for each in (before, after))
    is_known = after.consumers[name].residency.bytes is not None
    # A waiter that has started may have taken the memory already.
    if (fits and is_known) or before.free is None or after.free is None:
        return held - holds if is_known else 0
    return min(held - holds, after.free - before.free)
