"""What a request has running besides its app, and so keeps its permit out."""

import threading
from collections.abc import Callable

from msgspec import Struct, field


def _nothing() -> None:
    pass


class Hold:
    """Keeps the permit until `release`, which any thread may call, any number of times."""

    def __init__(self, on_release: Callable[["Hold"], None] | None = None) -> None:
        self._on_release = on_release

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release is not None:
            on_release(self)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Work(Struct, eq=False):
    _on_release: Callable[[], None]
    stopped: bool = False
    _pool_jobs_count: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _holds: set[Hold] = set()
    _pool_jobs: set[Hold] = set()

    def hold(self) -> Hold:
        return self._add_to(self._holds)

    def pool_job(self) -> Hold:
        """Counts only after `count_pool_jobs`. After a success it is background work."""
        return self._add_to(self._pool_jobs)

    def count_pool_jobs(self) -> None:
        self._pool_jobs_count = True

    def try_to_stop(self) -> bool:
        """True once, when nothing is held. Later holds are inert, since the permit has gone."""
        with self._lock:
            if self.stopped or self._holds or (self._pool_jobs_count and self._pool_jobs):
                return False
            self.stopped, self._on_release = True, _nothing  # no cycle is left for the collector
            return True

    def _add_to(self, holds: set[Hold]) -> Hold:
        with self._lock:
            if self.stopped:
                return Hold()
            hold = Hold(self._release)
            holds.add(hold)
            return hold

    def _release(self, hold: Hold) -> None:
        with self._lock:
            mattered = self._pool_jobs_count or hold in self._holds
            self._holds.discard(hold)
            self._pool_jobs.discard(hold)
        if mattered:
            self._on_release()
