"""Decodes a large JSON value without its long strings.

Decoding holds the interpreter's lock, so making a string of 50 MB would pause the event loop even
from another thread. A scan that copies nothing is several times shorter.
"""

import contextlib
import time

import msgspec
from msgspec import Raw

LARGE = 1 << 20
_SAMPLE = 1 << 16
_LONGEST_ESCAPE = 12
_MAX_DEPTH = 6
_BREATH = 0.003  # between two scans, or the loop would sit out both

_decode_one_level = msgspec.json.Decoder(list[Raw] | dict[str, Raw]).decode


class Excerpt(str):
    """The start of a text that is `scale` times as long."""

    scale = 1.0


def count(raw: Raw, *needles: bytes) -> int:
    view = memoryview(raw)
    blocks = (bytes(view[start : start + LARGE]) for start in range(0, len(view), LARGE))
    return sum(block.count(needle) for block in blocks for needle in needles)


def start_of(raw: Raw, length: int) -> bytes:
    return bytes(memoryview(raw)[:length])


def decode_abridged(raw: Raw, depth: int = 0) -> object:
    if len(raw) <= LARGE:
        return msgspec.json.decode(raw)
    if start_of(raw, 1) == b'"' or depth >= _MAX_DEPTH:
        return _excerpt(raw)
    time.sleep(_BREATH)
    level: list[Raw] | dict[str, Raw] = _decode_one_level(raw)
    if isinstance(level, list):
        return [decode_abridged(item, depth + 1) for item in level]
    return {key: decode_abridged(item, depth + 1) for key, item in level.items()}


def _excerpt(raw: Raw) -> Excerpt:
    sample = start_of(raw, _SAMPLE)
    text = sample.decode(errors="ignore")
    for cut in range(_SAMPLE, _SAMPLE - _LONGEST_ESCAPE, -1):
        with contextlib.suppress(msgspec.DecodeError, ValueError):  # it is within a character
            text = msgspec.json.decode(sample[:cut] + b'"', type=str)
            break
    excerpt = Excerpt(text)
    excerpt.scale = len(raw) / _SAMPLE
    return excerpt
