"""Takes a line out of what Docker, Kubernetes, journald or a JSON log formatter put around it.

A plain prefix, such as vLLM's or syslog's, stays on: the parser looks past it.
"""

import re
from typing import Any

import msgspec

from .lines import MAX_LINE

_CRI = re.compile(r"\d{4}-\d\d-\d\dT\S{8,40} (stdout|stderr) ([PF])(?: |$)")
_OUR_START = re.compile(r'\{"time":"[^"]*","event":')
_MESSAGE_KEYS = ("log", "MESSAGE", "message", "msg", "textPayload")
_DOCKER_KEYS = {"log", "stream", "time", "attrs"}
_MAX_LAYERS = 3


class Unwrapper:
    """For one file. Container runtimes split a long line, and its parts are joined here."""

    def __init__(self) -> None:
        self._parts: dict[str, list[str]] = {}
        self._lengths: dict[str, int] = {}

    def unwrap(self, line: str) -> str | None:
        """None while the rest of the line is still to come."""
        if _OUR_START.match(line):
            return line
        whole: str | None = line
        if cri := _CRI.match(line):
            whole = self._join(cri[1], line[cri.end() :], is_last=cri[2] == "F")
        for _ in range(_MAX_LAYERS):
            if whole is None or (message := _message(wrapper := _as_object(whole))) is None:
                break
            stream = wrapper.get("stream")
            # Log shippers use Docker's key too, but add their own and drop the newline.
            if stream in ("stdout", "stderr") and wrapper.keys() <= _DOCKER_KEYS:
                whole = self._join(f"docker {stream}", message, is_last=message.endswith("\n"))
            else:
                whole = message
        return whole

    def unfinished(self) -> list[str]:
        return ["".join(parts) for parts in self._parts.values()]

    def _join(self, stream: str, part: str, *, is_last: bool) -> str | None:
        parts = self._parts.setdefault(stream, [])
        length = self._lengths[stream] = self._lengths.get(stream, 0) + len(part)
        if length > MAX_LINE:
            parts.clear()
        elif part:
            parts.append(part)
        if not is_last:
            return None
        del self._parts[stream], self._lengths[stream]
        return "".join(parts)


def _as_object(line: str) -> dict[str, Any]:
    if not line.startswith("{") or _OUR_START.match(line):
        return {}
    try:
        return msgspec.json.decode(line, type=dict)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


def _message(wrapper: dict[str, Any]) -> str | None:
    if "event" in wrapper and "time" in wrapper:  # ours: a warning has a `message` of its own
        return None
    for key in _MESSAGE_KEYS:
        message = wrapper.get(key)
        if isinstance(message, str):
            return message
        if isinstance(message, list):  # journald's form for a line with colours in it
            try:
                return bytes(message).decode(errors="replace")
            except (TypeError, ValueError):
                return None
    return None
