"""The work that is running behind one gate, as its app counts it. Each start is checked."""

import threading
from collections import Counter
from typing import NamedTuple

from .plans import Plan
from .settings import IN_TURN


class _Run(NamedTuple):
    plan: Plan
    permits: int


class RunningWork:
    def __init__(self, policy):
        self.limits = (IN_TURN[0],)  # those that may be in force: two, during a reload
        self.over = {}  # the first start above each limit
        self.seen = Counter()
        self._policy = policy
        self._runs = {}
        self._parts = Counter()  # of each run: its task, its thread, its hold
        self._holds = {}
        self._lock = threading.RLock()

    def begin(self, run, plan, permits=1, granted_under=()):
        with self._lock:
            self._parts[run] += 1
            if run not in self._runs:
                # A timeout or the operator's cancel ends a hold, whatever its work is doing.
                for hold in [hold for hold in self._holds if not hold.is_live]:
                    self._end_hold(hold)
                self._check(plan, permits, {*self.limits, *granted_under})
                self._runs[run] = _Run(plan, permits)

    def end(self, run):
        with self._lock:
            self._parts[run] -= 1
            if not self._parts[run]:
                del self._parts[run], self._runs[run]

    def keep(self, run, plan, hold):
        """Returns what releases the hold."""

        def release():
            self._end_hold(hold)
            hold.release()

        with self._lock:
            self.begin(run, plan)
            self._holds[hold] = run
        return release

    def note_reload(self, limits):
        with self._lock:
            self.limits = (limits,)
            self.seen["a limit lowered below what ran"] += self.is_above(limits)

    def is_above(self, limits):
        classes = [run.plan.request_class for run in list(self._runs.values())]
        return len(classes) > limits.total or classes.count("batch") > limits.batch

    def __len__(self):
        return len(self._runs)

    def _end_hold(self, hold):
        with self._lock:
            if run := self._holds.pop(hold, None):
                self.end(run)

    def _check(self, plan, permits, limits):
        def within(name, sizes, counts):
            size = max(sizes)
            running = sum(run.permits for run in self._runs.values() if counts(run.plan))
            # One that is larger than the whole of a limit runs alone.
            if not size or running + min(permits, size) > size:
                self.over.setdefault(name, f"{plan} began beside {running}, under {size}")
            is_binding = name == "the total" or size < max(each.total for each in limits)
            self.seen[f"{name} reached"] += is_binding and running + permits == size

        within("the total", (each.total for each in limits), lambda other: True)
        caps = (each.of_tenant(self._policy, plan.tenant) for each in limits)
        within("a tenant's cap", caps, lambda other: other.tenant == plan.tenant)
        if plan.request_class == "batch":
            caps = (each.batch for each in limits)
            within("a class's cap", caps, lambda other: other.request_class == "batch")
        if plan.request_class != "urgent":
            left = (each.total - each.reserved for each in limits)
            within("a reservation", left, lambda other: other.request_class != "urgent")
        if any(run.plan.id == plan.id for run in self._runs.values()):
            self.over.setdefault("one run at a time", f"{plan} began again while it still ran")
