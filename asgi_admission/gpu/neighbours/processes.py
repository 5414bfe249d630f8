"""Which processes a consumer has: those behind its port, or in its systemd unit."""

import contextlib
import glob
import ipaddress
import os
import socket
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from ..lineage import lineage
from .calls import CallFailed, Deadline, TimedOut

# Programs that stand in front of the one that holds the memory, and are not its parent.
_GO_BETWEENS = frozenset(
    {"docker", "docker-proxy", "podman", "conmon", "nerdctl", "rootlessport", "rootlesskit"}
    | {"slirp4netns", "pasta", "pasta.avx2", "systemd", "systemd-socket-proxyd"}
    | {"nginx", "caddy", "haproxy", "traefik", "envoy", "socat", "ssh", "sshd"}
)


@dataclass(frozen=True, slots=True)
class Processes:
    pids: frozenset[int] = frozenset()  # their descendants belong to the consumer too
    doubt: str | None = None  # why it may hold memory although none of these does

    @property
    def not_running(self) -> bool:
        return not self.pids and self.doubt is None


def _go_between(pids: Iterable[int]) -> str | None:
    """The name of one that is a proxy or a container's front end."""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if (name := psutil.Process(pid).name()) in _GO_BETWEENS:
                return name
    return None


# A search reads every socket and every process's descriptors. So what it found is kept while that
# descriptor stays open, and one that found nothing is not repeated at once.
SEARCH_AGAIN_SECONDS = 30.0


class Port:
    def __init__(self, url: str) -> None:
        parsed = httpx.URL(url)
        self._host = parsed.host
        self._number = parsed.port or (443 if parsed.scheme == "https" else 80)
        self._sockets: dict[str, str | None] = {}  # the listeners' descriptors, and their targets
        self._last_search = Processes()
        self._search_again = Deadline(0)

    def processes(self, deadline: Deadline) -> Processes:
        if self._sockets and all(to and _target(at) == to for at, to in self._sockets.items()):
            return self._last_search
        self._sockets = {}
        try:
            socket.create_connection((self._host, self._number), deadline.left).close()
            addresses = _resolve(self._host)
        except ConnectionRefusedError:
            self._search_again = Deadline(0)
            return Processes()
        except OSError as error:
            raise CallFailed(f"its port cannot be reached ({type(error).__name__})") from None
        if not any(map(is_local, addresses)):
            return Processes(doubt="it is on another host")
        if self._search_again.passed:
            self._last_search = self._search(addresses)
            self._search_again = Deadline(SEARCH_AGAIN_SECONDS if self._last_search.doubt else 0)
        return self._last_search

    def _search(self, addresses: Collection[str], tries: int = 3) -> Processes:
        try:
            listeners = [
                each
                for each in psutil.net_connections("tcp")
                if each.status == psutil.CONN_LISTEN
                and each.laddr
                and each.laddr.port == self._number
                and each.laddr.ip.removeprefix("::ffff:") in ("0.0.0.0", "::", *addresses)
            ]
        except psutil.AccessDenied:
            return Processes(doubt="this user may not see who owns a socket")
        if not listeners:
            return Processes(doubt="its port is forwarded, as to a container")
        owned = {f"/proc/{each.pid}/fd/{each.fd}": each.pid for each in listeners if each.pid}
        if not owned:
            return Processes(doubt="its socket belongs to another user or another container")
        if name := _go_between(owned.values()):
            return Processes(doubt=f"its port leads only to {name}")
        self._sockets = {at: _target(at) for at in owned}
        # A child has its parent's sockets between fork and exec, and psutil may have named it.
        is_stale = not all(to and to.startswith("socket:") for to in self._sockets.values())
        if is_stale and psutil.LINUX and tries > 1:
            self._sockets = {}
            return self._search(addresses, tries - 1)
        return Processes(frozenset(_eldest(pid, self._sockets[at]) for at, pid in owned.items()))


def _eldest(pid: int, listener: str | None) -> int:
    """Forked workers share one socket, and psutil names just one of its owners."""
    if _holds(os.getpid(), listener):
        return os.getpid()
    ours = lineage(os.getpid())
    for ancestor in lineage(pid)[1:]:
        if ancestor in ours or _go_between([ancestor]) or not _holds(ancestor, listener):
            break
        pid = ancestor
    return pid


def _holds(pid: int, listener: str | None) -> bool:
    return listener is not None and listener in map(_target, glob.iglob(f"/proc/{pid}/fd/*"))


def _target(descriptor: str) -> str | None:
    try:
        return os.readlink(descriptor)
    except OSError:
        return None


def _resolve(host: str) -> set[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = {str(address[0]) for *_, address in found}
    return {{"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address) for address in addresses}


def is_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback or any(
        entry.address == address for entries in psutil.net_if_addrs().values() for entry in entries
    )


CGROUP_ROOTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/systemd")  # version 2, version 1


class Unit:
    def __init__(self, name: str, user: bool) -> None:
        self._name = name
        self._user = user
        self._main: psutil.Process | None = None
        self._group = ""

    def processes(self, deadline: Deadline) -> Processes:
        if not self._main_is_alive() and not self._look_up(deadline):
            return Processes()
        pids = _members(self._group) | ({self._main.pid} if self._main else set())
        if not pids:
            return Processes(doubt="its unit has no process that can be seen from here")
        front = _go_between(sorted(pids))
        return Processes(frozenset(pids), front and f"its unit leads only to {front}")

    def _main_is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            main = self._main
            return main is not None and main.is_running() and main.status() != psutil.STATUS_ZOMBIE
        return False

    def _look_up(self, deadline: Deadline) -> bool:
        """Whether it runs."""
        self._main = None
        shown = self.systemctl(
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

    def systemctl(self, deadline: Deadline, verb: str, *options: str) -> str:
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
