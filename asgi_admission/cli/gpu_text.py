"""The sections that `asgi-admission gpu` prints, each as lines of plain text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..config.settings import Settings
from ..gpu.device import Sample
from ..gpu.need import KvCache, Need
from .wording import UNKNOWN, number

_STATES = {True: "busy", False: "idle", None: UNKNOWN}


def device(source: str, sample: Sample, settings: Settings) -> Iterator[str]:
    unused = " (the middleware does not read it: ADMISSION_MEMORY is off)"
    yield f"Memory, from {source}{unused if settings.memory == 'off' else ''}"
    cards = [(card.name, _size(card.total), _size(card.free), card.id) for card in sample.cards]
    yield from _table(("device", "total", "free", "id"), cards, "<>><")
    room = max(0, sample.reading.free - settings.headroom)
    where = " on the tightest card" if len(cards) > 1 else ""
    yield f"  Room for requests{where}: {_size(room)}, after {_size(settings.headroom)} headroom."
    yield "  A running server also counts its own cache as free, which cannot be seen from here."
    if sample.processes is None:
        yield f"  Who holds the rest is unknown: {sample.why_no_processes}."
    elif sample.processes:
        largest_first = sorted(sample.processes.items(), key=lambda item: -(item[1] or 0))
        rows = [(str(pid), _size(size), _process_name(pid)) for pid, size in largest_first]
        yield ""
        yield f"Processes{where}"
        yield from _table(("pid", "holds", "name"), rows, ">><")


def kv_cache(cache: KvCache, settings: Settings) -> Iterator[str]:
    if settings.kv_bytes_per_token:
        overridden = f", which overrides {settings.model}" if settings.model else ""
        yield f"KV cache, from ADMISSION_KV_BYTES_PER_TOKEN{overridden}"
    else:
        yield f"KV cache of {settings.model}, at {cache.value_bytes} bytes a value"
    yield f"  {cache.per_token:,} bytes a token"
    for window in cache.windows:
        yield f"  and {window.per_token:,} more for each of the first {window.tokens:,} tokens"
    if cache.per_request:
        yield f"  and {_size(cache.per_request)} of state for each request"
    if cache.max_length:
        yield f"  Its longest sequence is {cache.max_length:,} tokens."


def requests(lengths: Sequence[int], need: Need, room: int | None) -> Iterator[str]:
    fixed = need.fixed
    yield f"Requests, each with {_size(fixed)} of ADMISSION_REQUEST_MEMORY" if fixed else "Requests"
    sizes = {number(n): need.for_length(n) for n in lengths} if need.cache else {"any": fixed}
    rows = [
        (tokens, _size(size), number(None if room is None else max(0, room) // size))
        for tokens, size in sizes.items()
    ]
    yield from _table(("tokens", "need", "fit now"), rows, ">>>")


def consumers(described: Mapping[str, Any]) -> Iterator[str]:
    yield "Consumers"
    rows = [
        (name, c["kind"], _size(c["resident_bytes"]), _STATES[c["busy"]], c["reason"] or "")
        for name, c in described["consumers"].items()
    ]
    yield from _table(("name", "kind", "holds", "state", ""), rows, "<<><<")
    if (unlisted := described["not_reclaimable_bytes"]) is not None:
        yield f"  Processes that are not listed hold {_size(unlisted)}, which is not reclaimable."


def eviction(need: int, missing: int, evict: Sequence[str], why_not: str | None) -> Iterator[str]:
    if missing <= 0:
        yield f"A need of {_size(need)} fits now. Nothing would be evicted."
    elif evict:
        yield f"A need of {_size(need)} is {_size(missing)} short. Would evict: {', '.join(evict)}."
    else:
        yield f"A need of {_size(need)} is {_size(missing)} short. Nothing would be evicted."
        yield f"  {why_not}"


def _size(value: int | None) -> str:
    """In MiB, as nvidia-smi has it."""
    if value is None:
        return UNKNOWN
    if 0 < value < 2**20:
        return f"{value:,} bytes"
    return f"{value / 2**20:,.{1 if value % 2**20 and value < 100 * 2**20 else 0}f} MiB"


def _process_name(pid: int) -> str:
    import psutil  # every command imports this module

    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "(not visible from here)"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for row in (head, *rows):
        cells = zip(row, alignment, widths, strict=True)
        yield "".join(f"  {cell:{side}{width}}" for cell, side, width in cells).rstrip()
