"""`asgi-admission gpu`: what the middleware would see of the device. It changes nothing."""

import argparse
from collections.abc import Iterable, Sequence
from concurrent.futures import wait
from typing import TYPE_CHECKING, Literal

from ..config import units
from ..config.settings import Settings
from ..gpu.device import DeviceError, Sample, open_device
from ..gpu.model_config import ModelError
from ..gpu.need import KvCache, Need
from ..process.concurrency import in_background
from . import gpu_text
from .errors import CommandError
from .wording import printable

if TYPE_CHECKING:
    from ..gpu.neighbours import Consumer

DRIVER_SECONDS = 20.0
_USUAL_LENGTHS = (1024, 8192, 32768)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a config.json, its folder or a cached hub name (default: ADMISSION_MODEL)"
    )
    parser.add_argument(
        "--tokens", type=_tokens, metavar="N", help="a request's prompt plus output"
    )
    parser.add_argument(
        "--consumers", metavar="FILE", help="the neighbours (default: ADMISSION_CONSUMERS)"
    )
    parser.add_argument(
        "--need", type=_size, metavar="SIZE", help="say what would be evicted for this much memory"
    )


def run(options: argparse.Namespace) -> int:
    settings = Settings(model=options.model, consumers=options.consumers)
    each = _need_of_a_request(settings)
    cache = each.cache
    if options.tokens and cache is None:
        raise CommandError("--tokens needs --model, or ADMISSION_KV_BYTES_PER_TOKEN")
    consumers = _consumers(settings.consumers) if settings.consumers else ()

    source = "nvml" if settings.memory == "off" else settings.memory
    sample, room, failure = None, None, None
    try:
        sample = _sample(source)
    except DeviceError as error:
        failure = f"there is no reading from {source}: {error}"
    else:
        room = sample.reading.free - settings.headroom
        _show(gpu_text.device(source, sample, settings))

    if cache is not None:
        _show(gpu_text.kv_cache(cache, settings))
    if cache is not None or each.fixed:
        lengths = [options.tokens] if options.tokens else _usual_lengths(cache)
        _show(gpu_text.requests(lengths, each, room))
    missing = None if options.need is None or room is None else options.need - room
    if consumers:
        _show_consumers(consumers, sample, options.need, missing)
    elif missing is not None:
        _show(gpu_text.eviction(options.need, missing, (), "No consumer is listed."))

    if failure:
        # Asking only what a model's cache costs takes no GPU.
        if cache is None or settings.memory != "off" or options.need is not None:
            raise CommandError(failure, exit_status=1)
        _show([f"How many fit is unknown, as {failure}."])
    return 0


def _need_of_a_request(settings: Settings) -> Need:
    try:
        return Need.from_settings(settings)
    except ModelError as error:
        raise CommandError(str(error)) from None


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


def _consumers(path: str | dict[str, object]) -> Sequence["Consumer"]:
    from ..gpu.neighbours import ConsumersError, load_consumers

    try:
        return load_consumers(path)
    except ConsumersError as error:
        raise CommandError(str(error)) from None


def _show_consumers(
    consumers: Sequence["Consumer"], sample: Sample | None, need: int | None, missing: int | None
) -> None:
    from ..gpu.neighbours import Neighbours

    neighbours = Neighbours(consumers, lambda: sample)
    neighbours.refresh()
    _show(gpu_text.consumers(neighbours.describe()))
    if need is not None and missing is not None:
        plan = neighbours.plan(missing)
        _show(gpu_text.eviction(need, missing, plan.evict, plan.reason))


def _show(lines: Iterable[str]) -> None:
    print(*map(printable, lines), "", sep="\n", flush=True)


def _tokens(text: str) -> int:
    try:
        if tokens := units.whole_number(text):
            return tokens
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")


def _size(text: str) -> int:
    try:
        return units.size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MiB or 8 GB") from None
