"""What each tenant used: in all for the report, and by day and model for `--usage`."""

import csv
import functools
import sys
from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from ...telemetry.entries import LoggedRequest, utc
from ..wording import printable
from .counters import Tally

_BUSIEST = 10
_HEAVIEST = 3  # by each measure
_DAY = 86400


class TenantRow(Struct, gc=False):
    tenant: str | None
    requests: int = 0
    rejected: int = 0
    disconnected: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    generation_ms: float | None = None
    max_queue_ms: float | None = None

    def __post_init__(self) -> None:
        if self.generation_ms:
            self.generation_ms = round(self.generation_ms * 10) / 10


class Tenants:
    def __init__(self) -> None:
        self._tally = Tally(TenantRow, key_fields=1)

    def add(self, requests: list[LoggedRequest]) -> None:
        rows = self._tally.rows
        for request in requests:
            if (row := rows.get(request.tenant)) is None:
                row = rows[request.tenant] = TenantRow(request.tenant)
            row.requests += 1
            if request.outcome == "rejected":
                row.rejected += 1
            elif request.outcome == "disconnected":
                row.disconnected += 1
            if request.prompt_tokens is not None:
                row.prompt_tokens = (row.prompt_tokens or 0) + request.prompt_tokens
            if request.cached_tokens is not None:
                row.cached_tokens = (row.cached_tokens or 0) + request.cached_tokens
            if request.completion_tokens is not None:
                row.completion_tokens = (row.completion_tokens or 0) + request.completion_tokens
            if request.running_ms is not None:
                row.generation_ms = (row.generation_ms or 0) + request.running_ms
            if request.queue_ms is not None and request.queue_ms >= (row.max_queue_ms or 0):
                row.max_queue_ms = request.queue_ms
        self._tally.make_room()

    def finish(self, named: set[str]) -> int:
        """Gives those that are named a row too. Returns how many sent a request."""
        for name in named:
            self._tally.rows.setdefault(name, TenantRow(name))
        count = self._tally.finish()
        return count - len(list(self._tally.select("WHERE requests = 0") if named else ()))

    def every(self) -> Iterator[TenantRow]:
        return self._tally.select("ORDER BY requests DESC, tenant")

    def notable(self, also: set[str]) -> list[TenantRow]:
        """The busiest, the heaviest by each measure, and these. The busiest comes first."""
        chosen = list(self._tally.select("ORDER BY requests DESC, tenant LIMIT ?", _BUSIEST))
        for measure in ("generation_ms", "prompt_tokens", "completion_tokens", "rejected"):
            heaviest = f"WHERE {measure} > 0 ORDER BY {measure} DESC LIMIT ?"
            chosen += self._tally.select(heaviest, _HEAVIEST)
        chosen += self._tally.select(f"WHERE tenant IN ({', '.join('?' * len(also))})", *also)
        unique = {row.tenant: row for row in chosen}.values()
        return sorted(unique, key=lambda row: (-row.requests, row.tenant or ""))


class _Usage(Struct, gc=False):
    day: str
    tenant: str
    model: str
    requests: int = 0
    refused: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    estimated_requests: int = 0


def write_usage(batches: Iterable[list[LoggedRequest]]) -> int:
    """As CSV on stdout. Returns how many rows it has."""
    tally = Tally(_Usage, key_fields=3)
    for requests in batches:
        for request in requests:
            day = _day(request.logged_at // _DAY) if request.logged_at else ""
            key = (day, request.tenant or "", request.model or "")
            if (row := tally.rows.get(key)) is None:
                row = tally.rows[key] = _Usage(*key)
            row.requests += 1
            row.refused += request.outcome == "rejected"
            row.prompt_tokens += request.prompt_tokens or 0
            row.cached_tokens += request.cached_tokens or 0
            row.completion_tokens += request.completion_tokens or 0
            row.reasoning_tokens += request.reasoning_tokens or 0
            row.estimated_requests += not request.tokens_exact and request.has_tokens
        tally.make_room()
    count = tally.finish()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_Usage.__struct_fields__)
    for row in tally.select("ORDER BY day, tenant, model"):
        row.tenant, row.model = _as_text(row.tenant), _as_text(row.model)
        writer.writerow(structs.astuple(row))
    return count


@functools.lru_cache(maxsize=64)
def _day(days_since_the_epoch: float) -> str:
    return f"{utc(days_since_the_epoch * _DAY):%Y-%m-%d}"


def _as_text(name: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula."""
    shown = printable(name)
    return f"'{shown}" if name.lstrip().startswith(("=", "+", "-", "@")) else shown
