"""How a command ends with a message."""

import argparse
import contextlib
from collections.abc import Callable
from typing import TypeVar

_Value = TypeVar("_Value")


class CommandError(Exception):
    """Its message names the cause. The status is 2 for bad input, and 1 for finding nothing."""

    def __init__(self, message: str, exit_status: int = 2) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def option(
    parse: Callable[[str], _Value], expected: str, accepts: Callable[[_Value], object] | None = None
) -> Callable[[str], _Value]:
    """A `type` for argparse, whose error says what was `expected`."""

    def parsed(text: str) -> _Value:
        with contextlib.suppress(ValueError, OverflowError):
            value = parse(text)
            if accepts is None or accepts(value):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parsed
