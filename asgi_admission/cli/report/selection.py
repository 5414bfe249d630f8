"""`--since`, `--until`, `--tenant` and `--class`: which entries count."""

import argparse
import contextlib
from datetime import datetime, timedelta, timezone

from msgspec import Struct, field
from pydantic import TypeAdapter

from ...config import units
from ..errors import CommandError
from .entry import Entry


class Selection(Struct):
    since: datetime | None = None
    until: datetime | None = None
    tenants: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    requests_left_out: int = 0

    def __post_init__(self) -> None:
        if self.since and self.until and self.since >= self.until:
            raise CommandError("--since must be earlier than --until")

    def takes(self, entry: Entry) -> bool:
        """An event that is about no tenant or class is about them all."""
        if self.since or self.until:
            at = entry.happened_at
            if at is None or (self.since and at < self.since.timestamp()):
                return False
            if self.until and at >= self.until.timestamp():
                return False
        is_request = entry.event == "request"
        if self.tenants and (is_request or entry.tenant) and entry.tenant not in self.tenants:
            return False
        has_class = is_request or entry.request_class
        return not (self.classes and has_class and entry.class_name not in self.classes)

    def in_words(self) -> str:
        parts = (
            self.tenants and f"of the tenant {' or '.join(self.tenants)}",
            self.classes and f"in the class {' or '.join(self.classes)}",
            self.since and f"from {self.since:%Y-%m-%d %H:%M:%S} UTC",
            self.until and f"before {self.until:%Y-%m-%d %H:%M:%S} UTC",
        )
        return ", ".join(part for part in parts if part)


def moment(text: str) -> datetime:
    """A date and time, in UTC unless it names an offset; or so long ago."""
    given = units.unquoted(text).upper().removesuffix("UTC").removesuffix("AGO").strip()
    with contextlib.suppress(ValueError, OverflowError):
        if given[4:5] == "-":
            read = TypeAdapter(datetime).validate_python(given if given[10:] else given + "T00:00")
            return read.replace(tzinfo=read.tzinfo or timezone.utc).astimezone(timezone.utc)
        if given[-1:].isalpha():  # a bare number could be a year, a time or a duration
            days, in_days, rest = given.partition("D")
            is_days = in_days and rest in ("", "AY", "AYS")
            seconds = 24 * units.duration(days + "h") if is_days else units.duration(given)
            return datetime.now(timezone.utc) - timedelta(seconds=seconds)
    raise argparse.ArgumentTypeError(
        f"{text!r} is neither a date and time, such as '2030-01-31 14:05' (UTC) or "
        "2030-01-31T15:05+01:00, nor a time ago, such as 90m or 2d"
    )
