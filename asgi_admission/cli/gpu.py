"""`asgi-admission gpu`: what the middleware would see of the device. It changes nothing."""

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from typing import Any, Literal

from ..config import units
from ..config.settings import Settings, SettingsError
from ..gpu.device import open_device
from ..gpu.model_config import ModelError
from ..gpu.need import KvCache, Need
from ..gpu.sample import DeviceError, Sample, format_size
from ..host.concurrency import in_background
from .errors import CommandError, option
from .wording import UNKNOWN, number, printable

DRIVER_SECONDS = 20.0
_STATES = {True: "busy", False: "idle", None: UNKNOWN}
_USUAL_LENGTHS = (1024, 8192, 32768)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a config.json, its folder or a cached hub name (default: ADMISSION_MODEL)"
    )
    count = option(units.whole_number, "a whole number, 1 or more", accepts=bool)
    parser.add_argument("--tokens", type=count, metavar="N", help="a request's prompt plus output")
    parser.add_argument(
        "--consumers", metavar="FILE", help="the neighbours (default: ADMISSION_CONSUMERS)"
    )
    parser.add_argument(
        "--need",
        type=option(units.size, "a size such as 512MiB or 8 GB"),
        metavar="SIZE",
        help="say what would be evicted for this much memory",
    )


def run(options: argparse.Namespace) -> int:
    from ..gpu.neighbours import Neighbours, load_consumers

    settings = Settings(model=options.model, consumers=options.consumers)
    try:
        each, consumers = Need.from_settings(settings), load_consumers(settings.consumers or {})
    except (ModelError, SettingsError) as error:
        raise CommandError(str(error)) from None
    if (cache := each.cache) is None and options.tokens:
        raise CommandError("--tokens needs --model, or ADMISSION_KV_BYTES_PER_TOKEN")

    source = "nvml" if settings.memory == "off" else settings.memory
    sample, room, failure = None, None, None
    try:
        sample = _sample(source)
    except DeviceError as error:
        failure = f"there is no reading from {source}: {error}"
    else:
        room = sample.reading.free - settings.headroom
        _show(_device_section(source, sample, settings))

    if cache is not None:
        _show(_kv_cache_section(cache, settings))
    if cache is not None or each.fixed:
        lengths = [options.tokens] if options.tokens else _usual_lengths(cache)
        _show(_requests_section(lengths, each, room))
    evict: Sequence[str] = ()
    why_not: str | None = "No consumer is listed."
    missing = None if options.need is None or room is None else options.need - room
    if consumers:
        neighbours = Neighbours(consumers, lambda: sample)
        neighbours.refresh()
        _show(_consumers_section(neighbours.describe()))
        if missing is not None:
            plan = neighbours.plan(missing)
            evict, why_not = plan.evict, plan.reason
    if missing is not None:
        _show(_eviction_section(options.need, missing, evict, why_not))

    if failure:
        # Asking only what a model's cache costs takes no GPU.
        if cache is None or settings.memory != "off" or options.need is not None:
            raise CommandError(failure, exit_status=1)
        _show([f"How many fit is unknown, as {failure}."])
    return 0


def _usual_lengths(cache: KvCache | None) -> list[int]:
    if cache is None:
        return []
    longest = cache.max_length or _USUAL_LENGTHS[-1]
    return [*(length for length in _USUAL_LENGTHS if length < longest), longest]


def _sample(source: Literal["nvml", "mlx"]) -> Sample:
    # Not even Ctrl-C ends a call that hangs in the driver.
    answer = in_background("device", lambda: open_device(source).sample())
    if not wait([answer], DRIVER_SECONDS).done:
        raise DeviceError(f"the driver did not answer within {DRIVER_SECONDS:g} s")
    return answer.result()


def _show(lines: Iterable[str]) -> None:
    print(*map(printable, lines), "", sep="\n", flush=True)


def _device_section(source: str, sample: Sample, settings: Settings) -> Iterator[str]:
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


def _kv_cache_section(cache: KvCache, settings: Settings) -> Iterator[str]:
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


def _requests_section(lengths: Sequence[int], need: Need, room: int | None) -> Iterator[str]:
    fixed = need.fixed
    yield f"Requests, each with {_size(fixed)} of ADMISSION_REQUEST_MEMORY" if fixed else "Requests"
    sizes = {number(n): need.for_length(n) for n in lengths} if need.cache else {"any": fixed}
    rows = [
        (tokens, _size(size), number(None if room is None else max(0, room) // size))
        for tokens, size in sizes.items()
    ]
    yield from _table(("tokens", "need", "fit now"), rows, ">>>")


def _consumers_section(described: Mapping[str, Any]) -> Iterator[str]:
    yield "Consumers"
    rows = [
        (name, c["kind"], _size(c["resident_bytes"]), _STATES[c["busy"]], c["reason"] or "")
        for name, c in described["consumers"].items()
    ]
    yield from _table(("name", "kind", "holds", "state", ""), rows, "<<><<")
    if (unlisted := described["not_reclaimable_bytes"]) is not None:
        yield f"  Processes that are not listed hold {_size(unlisted)}, which is not reclaimable."


def _eviction_section(
    need: int, missing: int, evict: Sequence[str], why_not: str | None
) -> Iterator[str]:
    if missing <= 0:
        yield f"A need of {_size(need)} fits now. Nothing would be evicted."
    elif evict:
        yield f"A need of {_size(need)} is {_size(missing)} short. Would evict: {', '.join(evict)}."
    else:
        yield f"A need of {_size(need)} is {_size(missing)} short. Nothing would be evicted."
        yield f"  {why_not}"


def _size(value: int | None) -> str:
    return UNKNOWN if value is None else format_size(value)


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
