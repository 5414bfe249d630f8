"""Measures one field of a request: its text, media and token ids, and how many prompts it holds."""

import re

import msgspec
from msgspec import Raw, Struct

from . import large_json
from .tokens import MEDIA_BYTES, is_base64, rough_tokens

MAX_VALUES = 10_000  # decoded of one body; a field past that is measured by its bytes
MEDIA_FIELDS = frozenset(("images", "videos", "image_data", "audio_data", "video_data"))

_MAX_DECODED_BYTES = 128 << 10  # of a field, without its long strings
_MEDIA_TYPES = frozenset(
    (
        *("image", "image_url", "input_image", "image_embeds", "audio", "audio_url"),
        *("input_audio", "audio_embeds", "video", "video_url", "file", "input_file", "base64"),
        "url",
    )
)
_NOT_FOR_THE_MODEL = frozenset(("type", "signature", "encrypted_content", "cache_control"))
_NUMBERS = re.compile(rb"((?:\[\s{0,64}){1,6})-?\d+([.e])?")
_OPENING = re.compile(rb'\[\s{0,256}(["\[{])')
_WHITESPACE = b" \t\r\n"


class Part(Struct, gc=False):
    text: float = 0
    non_ascii: float = 0
    media: int = 0
    token_ids: int = 0
    prompts: int = 1  # if the field is one that can hold a batch; 0 if it holds nothing
    is_of_strings: bool = False
    items: int = 1  # as `prompts`, where an object in a list is one too

    def add(self, other: "Part", times: int = 1) -> None:
        self.text += other.text * times
        self.non_ascii += other.non_ascii * times
        self.media += other.media * times
        self.token_ids += other.token_ids * times


def as_text(raw: Raw | large_json.Buffer) -> Part:
    """By its bytes: a schema, which reaches the model as JSON, or too much to decode."""
    characters, added = large_json.measure(raw)
    return Part(characters / 4, added / 3, large_json.count(raw, large_json.MEDIA))


class Measurer:
    """For the fields of one body, which share the bound on what is decoded."""

    def __init__(self, body_bytes: int) -> None:
        self._is_small = body_bytes <= 2 * MAX_VALUES
        self._values_left = MAX_VALUES

    def measure(self, name: str, raw: Raw) -> Part:
        view = memoryview(raw)
        if (numbers := _NUMBERS.match(view)) and not large_json.count(raw, b'"'):
            return _numbers(raw, depth=numbers[1].count(b"["), are_whole=not numbers[2])
        if not self._is_small:
            values = large_json.count(raw, b",", b"[", b"{", b":")
            if values > self._values_left or len(raw) > _MAX_DECODED_BYTES:
                return _undecoded(raw)
            self._values_left -= values
        value = msgspec.json.decode(raw)
        part = _walk({name: value})
        if not isinstance(value, (str, list, dict)):
            part.prompts = part.items = 0
        elif value and not isinstance(value, str):
            part.items = len(value)
            if isinstance(value, list) and isinstance(value[0], (str, list)):
                part.prompts, part.is_of_strings = len(value), isinstance(value[0], str)
            elif isinstance(value, dict) and name != "questions":
                part.items = 1
        return part


def _numbers(raw: Raw, depth: int, are_whole: bool) -> Part:
    """Token ids have one level, embeddings two and pixels three. One more makes a batch."""
    are_ids = are_whole and depth <= 2
    is_batch = depth > (1 if are_ids else 3 if are_whole else 2)
    prompts = _separated(raw, b"]" * (depth - 1) + b"," + b"[" * (depth - 1)) if is_batch else 1
    ids, media = (large_json.count(raw, b",") + 1, 0) if are_ids else (0, prompts)
    return Part(token_ids=ids, media=media, prompts=prompts, items=prompts)


def _separated(raw: Raw, separator: bytes) -> int:
    """How many items a list has, by what stands between them."""
    items, rest = 1, b""
    for block in large_json.blocks(raw):
        dense = rest + block.translate(None, _WHITESPACE)
        items += dense.count(separator)
        rest = dense[1 - len(separator) :]
    return items


def _undecoded(raw: Raw) -> Part:
    part = as_text(raw)
    opening = _OPENING.match(memoryview(raw))
    if opening and opening[1] == b'"':
        part.prompts = part.items = _separated(raw, b'","')
        part.text, part.is_of_strings = max(0, part.text - part.prompts * 3 / 4), True
    elif opening and opening[1] == b"[":
        part.prompts = part.items = _separated(raw, b"],[")
    elif opening:
        part.items = _separated(raw, b"},{")
    return part


def _walk(root: object) -> Part:
    part, pending, texts = Part(), [root], []
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, list):
            if value and type(value[0]) is int:
                part.token_ids += len(value)
            else:
                pending.extend(value)
        elif isinstance(value, dict):
            kind = value.get("type")
            if isinstance(kind, str) and kind in _MEDIA_TYPES:
                part.media += 1
                continue
            for key, inner in value.items():
                if key in MEDIA_FIELDS:
                    part.media += _media_count(inner)
                elif key not in _NOT_FOR_THE_MODEL:
                    pending.append(inner)
    whole = "".join(texts)
    if large_json.NOTE in whole or has_media(texts, whole):
        for text in texts:
            _add_text(part, text)
    else:
        part.text, part.non_ascii = rough_tokens(whole)
    return part


def _media_count(value: object) -> int:
    if not isinstance(value, list):
        return value is not None
    return sum(len(item) if isinstance(item, list) else item is not None for item in value)


def has_media(texts: list[str], joined: str) -> bool:
    return (len(joined) >= MEDIA_BYTES or ";base64," in joined) and any(map(_is_media, texts))


def _is_media(text: str) -> bool:
    if text.startswith("data:") and ";base64," in text[:128]:
        return True
    return len(text) >= MEDIA_BYTES and is_base64(text)


def _add_text(part: Part, text: str) -> None:
    if _is_media(text):
        part.media += 1
        return
    if large_json.NOTE in text:
        characters, added = large_json.left_out(text.encode())
        part.text += characters / 4
        part.non_ascii += added / 3
        text = text.rpartition(large_json.NOTE)[0] if characters else text
    plain, non_ascii = rough_tokens(text)
    part.text += plain
    part.non_ascii += non_ascii
