"""Notices that the file has changed, and says which changes a running server can take."""

import os
import re
from collections.abc import Mapping
from typing import Any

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

_READS = 3  # that must agree in a row, since half a file is often valid TOML
_A_SETTING = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)


class Watcher:
    """It opens the path anew each time, and so follows a symlink's swap and a rename."""

    def __init__(self, path: str | os.PathLike[str], keywords: Mapping[str, Any]) -> None:
        self._path = os.path.join(os.getcwd(), os.path.expanduser(path))  # the app may chdir
        self._keywords = {**keywords, "config": self._path}
        self._content, self._agreeing = self._read(), 0
        self._may_be_empty = self._is_empty()  # until it has held a setting

    def poll(self) -> Settings | SettingsError | None:
        """The settings, or what is wrong with the file: once at first, and once for each change,
        also one that puts the file back as it was. It blocks."""
        content = self._read()
        self._agreeing = self._agreeing + 1 if content == self._content else 1
        self._content = content
        if self._agreeing != _READS:
            return None
        result = self._load()
        if self._read() != content:  # what was loaded may not be what the reads agreed on
            self._agreeing = 0
            return None
        if isinstance(result, Settings):
            self._may_be_empty = self._is_empty()
        return result

    def _read(self) -> bytes | None:
        if not os.path.isfile(self._path):  # opening a pipe would block
            return None
        try:
            with open(self._path, "rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except OSError:
            return None

    def _is_empty(self) -> bool:
        content = self._content
        return content is not None and not _A_SETTING.search(content.decode("utf-8-sig", "replace"))

    def _load(self) -> Settings | SettingsError:
        if self._is_empty() and not self._may_be_empty:
            return SettingsError(f"{self._path} ({PREFIX}CONFIG) is empty.")
        try:
            return Settings(**self._keywords)
        except SettingsError as error:
            return error


def changes(old: Settings, new: Settings) -> tuple[list[str], list[str]]:
    """The names that differ: those that can change live, and those that need a restart."""
    before, after = (each.model_dump(exclude={"config"}) for each in (old, new))
    for values in (before, after):
        values["classes"] = list(values["classes"].items())  # their order counts
    changed = [name for name in before if before[name] != after[name]]
    return [n for n in changed if n in LIVE], [n for n in changed if n not in LIVE]


def with_live_changes(old: Settings, new: Settings) -> Settings:
    return old.model_copy(update={name: getattr(new, name) for name in LIVE})
