"""`--since`, `--until`, `--tenant` and `--class`: which entries count."""

from datetime import datetime, timedelta, timezone

from msgspec import Struct
from pydantic import TypeAdapter

from ...config import units
from ...telemetry.entries import LogEntry, LoggedRequest
from ..errors import CommandError

TIME_FORMS = (
    "a date and time, such as '2030-01-31 14:05' (UTC) or 2030-01-31T15:05+01:00, nor a time ago, "
    "such as 90m or 2d"
)


class Selection(Struct):
    since: datetime | None = None
    until: datetime | None = None
    tenants: list[str] = []
    classes: list[str] = []
    requests_left_out: int = 0

    def __post_init__(self) -> None:
        if self.since and self.until and self.since >= self.until:
            raise CommandError("--since must be earlier than --until")

    def takes(self, entry: LogEntry) -> bool:
        """A request counts by its arrival. A notice that is about no tenant is about them all."""
        if not isinstance(entry, LoggedRequest):
            is_about_others = self.tenants and entry.tenant and entry.tenant not in self.tenants
            return not is_about_others and self._spans(entry.logged_at)
        return (
            (not self.tenants or entry.tenant in self.tenants)
            and (not self.classes or entry.request_class in self.classes)
            and self._spans(entry.arrived_at)
        )

    def among(self, requests: list[LoggedRequest]) -> list[LoggedRequest]:
        """Those that it takes. The others are counted."""
        if not (self.since or self.until or self.tenants or self.classes):
            return requests
        taken = list(filter(self.takes, requests))
        self.requests_left_out += len(requests) - len(taken)
        return taken

    def _spans(self, at: float | None) -> bool:
        if at is None:
            return not (self.since or self.until)
        is_too_early = self.since and at < self.since.timestamp()
        return not is_too_early and not (self.until and at >= self.until.timestamp())

    def in_words(self) -> str:
        parts = (
            self.tenants and f"of the tenant {' or '.join(self.tenants)}",
            self.classes and f"in the class {' or '.join(self.classes)}",
            self.since and f"from {self.since:%Y-%m-%d %H:%M:%S} UTC",
            self.until and f"before {self.until:%Y-%m-%d %H:%M:%S} UTC",
        )
        return ", ".join(part for part in parts if part)


def requests_in(entries: list[LogEntry]) -> list[LoggedRequest]:
    return [each for each in entries if type(each) is LoggedRequest]


def moment(text: str) -> datetime:
    """A date and time, in UTC unless it names an offset; or so long ago."""
    given = units.unquoted(text).upper().removesuffix("UTC").removesuffix("AGO").strip()
    if given[4:5] == "-":
        read = TypeAdapter(datetime).validate_python(given if given[10:] else given + "T00:00")
        return read.replace(tzinfo=read.tzinfo or timezone.utc).astimezone(timezone.utc)
    if not given[-1:].isalpha():
        raise ValueError("a bare number could be a year, a time or a duration")
    days, in_days, rest = given.partition("D")
    is_days = in_days and rest in ("", "AY", "AYS")
    seconds = 24 * units.duration(days + "h") if is_days else units.duration(given)
    return datetime.now(timezone.utc) - timedelta(seconds=seconds)
