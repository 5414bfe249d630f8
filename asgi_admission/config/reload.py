"""Notices that the file has changed, and says which changes a running server can take."""

import os
import re
import signal
import stat
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from .settings import PREFIX, Settings, SettingsError
from .sources import MAX_FILE_BYTES

LIVE = frozenset(
    {
        *("max_concurrent", "max_queue", "queue_timeout", "starvation_timeout", "token_budget"),
        *("tenant_header", "tenant_max_concurrent", "tenant_weights", "priority_header"),
        *("policy", "overload", "ttft_target", "tpot_target", "deadlines", "reject_status"),
        *("classes", "tenants", "run_timeout", "keepalive", "log_client"),
        *("cache_tokens", "cache_wait", "cached_weight", "observe"),
    }
)

# How many reads in a row must agree. Half a file is often valid TOML, so signs of one add more.
_READS = 2
_READS_IF_CUT_SHORT = 3
_READS_IF_OPEN_FOR_WRITING = 20
_A_SETTING = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)


class _Reading(NamedTuple):
    content: bytes | None = None  # None: it cannot be read
    modified: int = 0


class Watcher:
    """It opens the path anew each time, and so follows a symlink's swap and a rename.

    Given `in_force`, it also reports a change made since those settings were read.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        keywords: Mapping[str, Any],
        in_force: Settings | None = None,
    ) -> None:
        self._path = os.path.join(os.getcwd(), os.path.expanduser(path))  # the app may chdir
        self._keywords = {**keywords, "config": self._path}
        self._latest, self._agreeing = self._read(), 0
        self._counted = self._latest.content
        self._unconfirmed = in_force

    def poll(self) -> Settings | SettingsError | None:
        """The new settings, or what is wrong with the file, once for each change. It blocks."""
        reading = self._read()
        self._agreeing = self._agreeing + 1 if reading == self._latest else 1
        self._latest = reading
        is_same = reading.content == self._counted
        if (is_same and self._unconfirmed is None) or self._agreeing < self._reads_needed(reading):
            return None
        result = self._load(reading)
        if self._read() != reading:  # what was loaded may not be what the reads agreed on
            self._agreeing = 0
            return None
        in_force, self._unconfirmed, self._counted = self._unconfirmed, None, reading.content
        if is_same and in_force is not None:
            if isinstance(result, Settings) and not any(changes(in_force, result)):
                return None
            if _is_empty(reading):  # a server may start with an empty file
                return None
        return result

    def _read(self) -> _Reading:
        try:
            if not stat.S_ISREG((found := os.stat(self._path)).st_mode):
                return _Reading()  # opening a pipe would block
            with open(self._path, "rb") as file:
                return _Reading(file.read(MAX_FILE_BYTES + 1), found.st_mtime_ns)
        except OSError:
            return _Reading()

    def _reads_needed(self, reading: _Reading) -> int:
        new, old = reading.content, self._counted or b""
        if not new or new == old:
            return _READS
        if _is_open_for_writing(self._path):
            return _READS_IF_OPEN_FOR_WRITING
        is_cut_short = old.startswith(new) or (old.endswith(b"\n") and not new.endswith(b"\n"))
        return _READS_IF_CUT_SHORT if is_cut_short else _READS

    def _load(self, reading: _Reading) -> Settings | SettingsError:
        if _is_empty(reading):
            return SettingsError(f"{self._path} ({PREFIX}CONFIG) is empty.")
        try:
            return Settings(**self._keywords)
        except SettingsError as error:
            return error


def _is_empty(reading: _Reading) -> bool:
    content = reading.content
    return content is not None and not _A_SETTING.search(content.decode("utf-8-sig", "replace"))


def _is_open_for_writing(path: str) -> bool:
    """Linux refuses a read lease on such a file. It tells only the file's owner, or root."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with open(path, "rb") as file:
            # A writer that comes just now gets us a signal, and the usual one would end us.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def changes(old: Settings, new: Settings) -> tuple[list[str], list[str]]:
    """The names that differ: those that can change live, and those that need a restart."""
    names = (name for name in Settings.model_fields if name != "config")
    changed = [name for name in names if _meaning(old, name) != _meaning(new, name)]
    return [n for n in changed if n in LIVE], [n for n in changed if n not in LIVE]


def with_live_changes(old: Settings, new: Settings) -> Settings:
    values = {name: getattr(new if name in LIVE else old, name) for name in Settings.model_fields}
    were_set = (old.model_fields_set - LIVE) | (new.model_fields_set & LIVE)
    return Settings.model_construct(were_set, **values)


def _meaning(settings: Settings, name: str) -> object:
    if name == "policy":  # a fifo that was set is stricter than the default one
        return settings.policy, name in settings.model_fields_set
    if name == "classes":  # their order counts
        return [(each, vars(table)) for each, table in settings.classes.items()]
    if name == "tenants":
        return {each: vars(table) for each, table in settings.tenants.items()}
    return getattr(settings, name)
