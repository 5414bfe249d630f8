"""A hook into the engine that fails gives one warning, and its feature is then left out."""

import contextlib
from collections.abc import Iterator

from ..telemetry.log import Log

_WITHOUT = {
    "sizing": "the permits are not taken from its batch size",
    "cache": "the size of its prefix cache is unknown, so set ADMISSION_CACHE_TOKENS",
    "resets": "the mirror is not emptied when its prefix cache is",
    "jobs": "abandoned requests are stopped and tokens are counted in the generic way",
    "queue": "requests are not held back for its own queue",
    "authentication": "requests with a wrong key wait in the queue",
    "options": "its priorities and a split of prefill and decode are not taken into account",
    "background": "responses in the background do not keep their permits",
    "load": "its reports of its load leave out the requests that wait here",
    "health": "its death is not noticed",
    "sleep": "requests reach it while it is asleep",
    "processes": "each API process reports only its own waiters, and knows only its own sleeps",
}


class Faults:
    def __init__(self, engine: str, log: Log) -> None:
        self.broken: set[str] = set()
        self.log = log
        self._engine = engine

    @property
    def can_read_queue(self) -> bool:
        return not self.broken & {"jobs", "queue"}

    @contextlib.contextmanager
    def guarded(self, feature: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(feature, error)

    def report(self, feature: str, error: Exception, cause: str | None = None) -> None:
        if feature not in self.broken:
            self.broken.add(feature)
            missing = getattr(error, "name", None)
            cause = cause or (f"has no `{missing}`" if missing else "does not answer as expected")
            message = f"{self._engine} {cause}: {_WITHOUT[feature]}."
            self.log.warn("engine_hook_missing", message, error)
