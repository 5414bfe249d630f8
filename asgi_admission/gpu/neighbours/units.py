"""A systemd unit: its processes, stopping it and starting it."""

import contextlib
import subprocess
from pathlib import Path

import psutil

from .calls import CallFailed, Deadline, TimedOut
from .processes import Processes, go_between, is_alive

CGROUP_ROOTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/systemd")  # version 2, version 1


class Unit:
    def __init__(self, name: str, user: bool) -> None:
        self._name = name
        self._user = user
        self._main: psutil.Process | None = None
        self._group = ""

    def processes(self, deadline: Deadline) -> Processes:
        if (self._main is None or not is_alive(self._main)) and not self._look_up(deadline):
            return Processes()
        pids = _members(self._group) | ({self._main.pid} if self._main else set())
        if not pids:
            return Processes(doubt="its unit has no process that can be seen from here")
        front = next(filter(None, map(go_between, sorted(pids))), None)
        return Processes(frozenset(pids), front and f"its unit leads only to {front}")

    def stop(self, deadline: Deadline) -> None:
        self._systemctl(deadline, "stop")

    def start(self, deadline: Deadline) -> None:
        self._systemctl(deadline, "start", "--no-block")  # loading a model can take minutes

    def _look_up(self, deadline: Deadline) -> bool:
        """Whether it runs."""
        self._main = None
        shown = self._systemctl(
            deadline, "show", "--property=LoadState,ActiveState,MainPID,ControlGroup"
        )
        facts = dict(line.partition("=")[::2] for line in shown.splitlines())
        self._group = facts.get("ControlGroup", "")
        with contextlib.suppress(psutil.Error, ValueError):
            if pid := int(facts.get("MainPID", "")):
                self._main = psutil.Process(pid)
        if self._main is None and facts.get("LoadState") == "not-found":
            manager = "this user's" if self._user else "the system's"
            raise CallFailed(f"{manager} systemd has no unit {self._name}")
        return facts.get("ActiveState") not in ("inactive", "failed")

    def _systemctl(self, deadline: Deadline, verb: str, *options: str) -> str:
        scope = ("--user",) if self._user else ()
        try:
            done = subprocess.run(
                ["systemctl", *scope, "--no-ask-password", verb, *options, "--", self._name],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=deadline.left,
            )
        except subprocess.TimeoutExpired:
            raise TimedOut from None
        except OSError as error:
            raise CallFailed(f"systemctl cannot be run ({error.strerror})") from None
        if done.returncode:
            said = done.stderr.strip().partition("\n")[0][:200] or f"status {done.returncode}"
            raise CallFailed(f"systemctl {verb} failed ({said})")
        return done.stdout


def _members(group: str) -> set[int]:
    """A control group also has the processes whose parent has gone."""
    pids: set[int] = set()
    for root in CGROUP_ROOTS if group.strip("/") else ():
        with contextlib.suppress(OSError):
            for listing in Path(root, group.lstrip("/")).rglob("cgroup.procs"):
                pids.update(map(int, listing.read_text().split()))
    return pids - {0}  # 0 stands for a process of another namespace
