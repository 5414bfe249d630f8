"""The language model's part of a config, with checked access to its values."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .families import DEFAULTS, NESTED_DEFAULTS, SYNONYMS
from .files import ModelError

_WRAPPERS = ("text_config", "llm_config", "language_config", "thinker_config")


class Config:
    """A key that is null counts as absent, and keeps its default away."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self._path = path
        stated = _unwrapped(_with_usual_names(values))
        self.family = str(stated.get("model_type") or "")
        self._values: dict[str, Any] = DEFAULTS.get(self.family, {}) | stated

    def changed(self, values: Mapping[str, Any]) -> "Config":
        return Config(self._path, {**self._values, **values})

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def number(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise self.not_understood(f"it has no {key}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise self.bad(key, f"a whole number, {least} or more")
        return value

    def switch(self, key: str, default: bool = False) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.bad(key, "true or false")
        return default if self.get(key) is None else bool(self.get(key))

    def items(self, key: str) -> list[Any]:
        if not isinstance(self.get(key), list | None):
            raise self.bad(key, "a list")
        return self.get(key) or []

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(self.get(key), dict | None):
            raise self.bad(key, "an object")
        return self.get(key) or {}

    def refuse_any(self, keys: re.Pattern[str]) -> None:
        for key, value in self._values.items():
            if value and keys.search(key):
                raise self.not_understood(f"the effect of its {key} is not known")

    def bad(self, key: str, expected: str) -> ModelError:
        return self.not_understood(f"its {key} is {reprlib.repr(self.get(key))}, not {expected}")

    def not_understood(self, why: str) -> ModelError:
        family = f" ({self.family})" if self.family else ""
        return ModelError(
            f"The KV cache of {self._path}{family} cannot be worked out: {why}. "
            "Set ADMISSION_KV_BYTES_PER_TOKEN instead."
        )


def _with_usual_names(values: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(values)
    for usual, others in SYNONYMS.items():
        for other in others:
            if renamed.get(usual) is None and values.get(other) is not None:
                renamed[usual] = values[other]
    return renamed


def _unwrapped(outer: dict[str, Any]) -> dict[str, Any]:
    for key in _WRAPPERS:
        if outer.get(key) and isinstance(outer[key], dict):
            inner = _with_usual_names(outer[key])
            # A model is loaded in the outer type, whatever its parts were saved in.
            inner["dtype"] = outer.get("dtype") or inner.get("dtype")
            return _unwrapped(NESTED_DEFAULTS.get(str(inner.get("model_type")), {}) | inner)
    return outer
