"""From a URL to the processes that listen on its port."""

import ipaddress
import os
import socket
from collections.abc import Collection
from typing import Any

import httpx
import psutil

from .calls import CallFailed, Deadline
from .processes import Processes, go_between, is_alive, lineage

# A search reads every process's descriptors, so one that found nothing is not repeated at once.
SEARCH_AGAIN_SECONDS = 30.0


class Port:
    def __init__(self, url: str) -> None:
        parsed = httpx.URL(url)
        self._host = parsed.host
        self._number = parsed.port or (443 if parsed.scheme == "https" else 80)
        self._addresses: Collection[str] = ()
        self._listeners: list[psutil.Process] = []
        self._last_search = Processes()
        self._search_again = Deadline(0)

    def processes(self, deadline: Deadline) -> Processes:
        if self._listeners and all(is_alive(p) and self._listens(p) for p in self._listeners):
            return self._last_search
        self._listeners = []
        try:
            self._addresses = _resolve(self._host)
            if not any(map(is_local, self._addresses)):
                return Processes(doubt="it is on another host")
            socket.create_connection((self._host, self._number), deadline.left).close()
        except ConnectionRefusedError:
            self._search_again = Deadline(0)
            return Processes()
        except OSError as error:
            raise CallFailed(f"its port cannot be reached ({type(error).__name__})") from None
        if self._search_again.passed:
            self._last_search = self._search()
            self._search_again = Deadline(SEARCH_AGAIN_SECONDS if self._last_search.doubt else 0)
        return self._last_search

    def _search(self) -> Processes:
        if self._listens(psutil.Process()):
            self._listeners = [psutil.Process()]
            return Processes(frozenset({os.getpid()}))
        try:
            owners = {c.pid for c in psutil.net_connections("tcp") if self._is_listener(c)}
        except psutil.AccessDenied:
            return Processes(doubt="this user may not see who owns a socket")
        if not owners:
            return Processes(doubt="its port is forwarded, as to a container")
        pids = [pid for pid in owners if pid is not None]
        if not pids:
            return Processes(doubt="its socket belongs to another user or another container")
        for pid in pids:
            if name := go_between(pid):
                return Processes(doubt=f"its port leads only to {name}")
        try:
            self._listeners = [self._eldest_listener(pid) for pid in pids]
        except psutil.Error:
            raise CallFailed("its process ended while it was looked up") from None
        return Processes(frozenset(process.pid for process in self._listeners))

    def _eldest_listener(self, pid: int) -> psutil.Process:
        """Forked workers share one socket, and psutil names just one of its owners."""
        eldest, ours = psutil.Process(pid), lineage(os.getpid())
        for ancestor in lineage(pid)[1:]:
            parent = psutil.Process(ancestor)
            if ancestor in ours or go_between(ancestor) or not self._listens(parent):
                break
            eldest = parent
        return eldest

    def _listens(self, process: psutil.Process) -> bool:
        name = "net_connections" if psutil.version_info >= (6,) else "connections"
        try:
            return any(map(self._is_listener, getattr(process, name)("tcp")))
        except psutil.Error:
            return False

    def _is_listener(self, connection: Any) -> bool:
        return bool(
            connection.status == psutil.CONN_LISTEN
            and connection.laddr.port == self._number
            and connection.laddr.ip.removeprefix("::ffff:") in ("0.0.0.0", "::", *self._addresses)
        )


def _resolve(host: str) -> set[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = {str(address[0]) for *_, address in found}
    return {{"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address) for address in addresses}


def is_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback or any(
        entry.address == address for entries in psutil.net_if_addrs().values() for entry in entries
    )
