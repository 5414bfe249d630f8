"""What a port or a unit leads to, and who descends from whom."""

import contextlib
from dataclasses import dataclass

import psutil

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


def lineage(pid: int) -> list[int]:
    """The process and its ancestors, nearest first. Empty if it cannot be seen from here."""
    found: list[int] = []
    with contextlib.suppress(psutil.Error):
        while pid > 0 and pid not in found:
            process = psutil.Process(pid)
            found.append(pid)
            pid = process.ppid()
    return found


def go_between(pid: int) -> str | None:
    """Its name, if it is a proxy or a container's front end."""
    try:
        name = psutil.Process(pid).name()
    except psutil.Error:
        return None
    return name if name in _GO_BETWEENS else None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
