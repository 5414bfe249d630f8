"""Measures JSON that is too large, or has too many values, to be decoded: a block at a time.

The decoder holds the interpreter's lock, so such JSON would pause the event loop even from
another thread.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Raw

from .tokens import MEDIUM, UNREAD_FIELDS, Amount, is_base64

BLOCK = 16 << 10
MAX_DECODED = 4 << 20

_LONG = 1024
_UNREAD = frozenset(name.encode() for name in UNREAD_FIELDS)
_MEDIUM = MEDIUM.encode()
_UNMASK = bytes.maketrans(b"\1\2", b'\\"')
_OBJECT = re.compile(rb'\{\s*["}]')
_NUMBERS = re.compile(rb"((?:\[\s{0,64}){1,6})-?\d+([.e])?")
_FIRST_ITEM = re.compile(rb'\[\s{0,256}(["\[{])')
_KINDS_AND_SEPARATORS = {b'"': (str, b'","'), b"[": (list, b"],["), b"{": (dict, b"},{")}
_WHITESPACE = b" \t\r\n"


def blocks(data: bytes | bytearray | Raw) -> Iterator[bytes]:
    view = memoryview(data)
    return (bytes(view[start : start + BLOCK]) for start in range(0, len(view), BLOCK))


class Outline:
    """JSON without its long strings, or those that no model reads. It stops at either bound."""

    def __init__(self, source: Iterable[bytes], max_strings: int, max_bytes: int = MAX_DECODED):
        self.json = bytearray()
        self.left_out = Amount()
        self.bytes_read = 0
        self._key = b""  # the string before this one
        self._in_string = self._has_base64 = False
        quotes, rest = 0, b""
        for block in source:
            if len(self.json) > max_bytes or quotes > 2 * max_strings:
                break
            self.bytes_read += len(block)
            *runs, rest = _masked(rest + block).split(b'"')
            self.json += b'"'.join([*map(self._kept, runs), b""]).translate(_UNMASK)
            quotes += len(runs)
            if not self._in_string:
                self.json += rest
                rest = b""
            elif len(rest) > 3 * _LONG:  # what stays is long enough to be judged alone
                self._leave_out(rest[: -2 * _LONG])
                rest = rest[-2 * _LONG :]
        self._leave_out(rest)

    def amount(self, length: int) -> Amount:
        """Of JSON of that length, if the rest is like the part that was read."""
        read, whole = Amount(media=self.json.count(_MEDIUM) + self._has_base64), Amount()
        read.add(self.left_out)
        for block in blocks(self.json):
            read.add(_as_text(block))
        whole.add(read, length / self.bytes_read)
        return whole

    def _kept(self, run: bytes) -> bytes:
        """Of what stands between two quotes."""
        self._in_string = not self._in_string
        if self._in_string:
            if b"," in run:
                self._key = b""
            return run
        if len(run) > _LONG or self._key in _UNREAD:
            self._leave_out(run)
            run, self._has_base64 = _MEDIUM if self._has_base64 else b"", False
        self._key = run
        return run

    def _leave_out(self, text: bytes) -> None:
        if self._key in _UNREAD:
            return
        if len(text) > _LONG and is_base64(text.decode("latin-1")):
            self._has_base64 = True
        else:
            self.left_out.add(_as_text(text))


def _masked(json: bytes) -> bytes:
    """Each quote that is left begins or ends a string."""
    return json.replace(b"\\\\", b"\\\1").replace(b'\\"', b"\\\2") if b"\\" in json else json


def _as_text(json: bytes) -> Amount:
    characters = len(json) if json.isascii() else len(json.decode(errors="ignore"))
    added = len(json) - characters
    if b"\\" in json:
        characters -= json.count(b"\\")
        if escapes := json.count(b"\\u"):
            pairs = json.count(b"\\ud8")
            characters -= 4 * escapes + pairs
            added += 2 * (escapes - json.count(b"\\u00")) - pairs
    return Amount(max(characters, 0) / 4, added / 3)


def has_more_objects(json: bytes, most: int) -> bool:
    """Braces in its strings count too, but only if they look like an object's."""
    braces = 0
    for block in blocks(json):
        braces += len(block) - len(block.replace(b"{", b""))  # three times as fast as `count`
        if braces > most:
            return any(islice(_OBJECT.finditer(json), most, None))
    return False


def numbers(raw: Raw) -> tuple[Amount, int] | None:
    """What an array of only numbers amounts to, and the prompts in it.

    Token ids have one level, embeddings two and pixels three. One more makes a batch.
    """
    opening = _NUMBERS.match(memoryview(raw))
    if not opening or any(b'"' in block for block in blocks(raw)):
        return None
    depth, are_whole = opening[1].count(b"["), not opening[2]
    are_ids = are_whole and depth <= 2
    is_batch = depth > (1 if are_ids else 3 if are_whole else 2)
    prompts = _separated(raw, b"]" * (depth - 1) + b"," + b"[" * (depth - 1)) if is_batch else 1
    if are_ids:
        return Amount(token_ids=1 + sum(block.count(b",") for block in blocks(raw))), prompts
    return Amount(media=prompts), prompts


def digits(raw: Raw) -> Iterator[bytes]:
    """One prompt's token ids with only their commas: about as many bytes as their text has."""
    return (block.translate(None, b"[]" + _WHITESPACE) for block in blocks(raw))


def list_items(raw: Raw) -> tuple[int, type | None]:
    """About how many items it has, if it is a list, and the type of the first."""
    if not (first := _FIRST_ITEM.match(memoryview(raw))):
        return 1, None
    kind, separator = _KINDS_AND_SEPARATORS[first[1]]
    return _separated(raw, separator), kind


def _separated(raw: Raw, separator: bytes) -> int:
    items, rest = 1, b""
    for block in blocks(raw):
        dense = rest + block.translate(None, _WHITESPACE)
        items += dense.count(separator)
        rest = dense[1 - len(separator) :]
    return items
