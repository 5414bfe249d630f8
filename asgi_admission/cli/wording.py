"""Figures and other people's text, as they are shown to a person."""

from collections.abc import Mapping

UNKNOWN = "-"
TOKEN_KINDS = ("prompt", "cached", "completion", "reasoning")


def printable(text: str) -> str:
    """With escapes in place of what could steer a terminal, turn a line around or hide in it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def short_number(value: float | None) -> str:
    """For a narrow column: 12,345, then 123k, 1.2M and so on."""
    if value is None or value < 100_000:
        return number(value)
    for unit in "kMBT":
        if (value := value / 1000) < 999.5 or unit == "T":
            break
    return f"{value:.{1 if value < 9.95 else 0}f}{unit}"


def counted(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def known_counts(counts: Mapping[str, int | None]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count is not None)


def share(part: float | None, whole: float | None) -> str:
    """It reads 0% or 100% only where that is exact."""
    if part is None or not whole:
        return UNKNOWN
    percent = 100 * part / whole
    if 0 < percent < 1:
        return "<1%"
    return ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if ms < 999.5:
        return f"{ms:.0f} ms"
    seconds = ms / 1000
    for unit, length, until in (("s", 1, 99.95), ("min", 60, 99.95), ("h", 3600, 48)):
        if seconds / length < until:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds / 86400:,.1f} d"


def round_duration(seconds: int) -> str:
    """In the largest unit that needs no fraction."""
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    return next(f"{seconds // length} {unit}" for unit, length in units if seconds % length == 0)


def size(value: int | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value / 2**30:,.1f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"
