"""Whose descendant a process is. Listing children instead would scan every process."""

import contextlib

import psutil


def lineage(pid: int) -> list[int]:
    """The process and its ancestors, nearest first. Empty if it cannot be seen from here."""
    found: list[int] = []
    with contextlib.suppress(psutil.Error):
        while pid > 0 and pid not in found:
            process = psutil.Process(pid)
            found.append(pid)
            pid = process.ppid()
    return found
