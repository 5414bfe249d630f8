"""A prompt as the text that a model reads, in its order, and the hashes of that text's pieces."""

import secrets
import struct
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from ..gate.ticket import PIECE_BYTES
from .tokens import MEDIA_BYTES, MEDIA_TOKENS, MEDIUM, UNREAD_FIELDS, Amount, is_base64

SCHEMA_FIELDS = ("tools", "functions")
MEDIA_FIELDS = ("images", "videos", "image_data", "audio_data", "video_data")
_MEDIA_TYPES = frozenset(
    (
        *("image", "image_url", "input_image", "image_embeds", "audio", "audio_url"),
        *("input_audio", "audio_embeds", "video", "video_url", "file", "input_file", "base64"),
        *("url", "document"),
    )
)
_UNREAD_KEYS = frozenset(("type", "cache_control", *UNREAD_FIELDS))
_BILLING_BLOCK = "x-anthropic-billing-header"  # Claude Code's: it varies, and vLLM drops it
_QUOTE = ord('"')
_PADDING = " " * (4 * MEDIA_TOKENS)
_MAX_RENDERED_MEDIA = 1000
_PIECE = struct.Struct(f"{PIECE_BYTES}s")
_BATCH_TEXTS, _BATCH_CHARACTERS = 128, 64 << 10
_PROCESS_KEY = secrets.randbits(64)

# The shapes of chat, Messages, Responses and Ollama. A field that is not named here is skipped,
# so ids, signatures and cache markers never count. Every list holds only objects: counting a
# body's braces then bounds what decoding it can make.


class _Source(Struct, gc=False):
    type: str | None = None
    url: Raw = Raw()
    data: Raw = Raw()
    file_data: Raw = Raw()
    file_id: Raw = Raw()


class Block(Struct, gc=False):
    """A part of a message's content."""

    type: str
    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    input: Raw = Raw()
    content: "str | Block | list[Block] | None" = None
    source: str | _Source | None = None
    image_url: str | _Source | None = None
    audio_url: str | _Source | None = None
    video_url: str | _Source | None = None
    input_audio: _Source | None = None
    file: _Source | None = None
    file_data: Raw = Raw()
    file_id: Raw = Raw()


Content = str | Block | list[Block] | None


class _Function(Struct, gc=False):
    name: str = ""
    arguments: Raw = Raw()


class _Call(Struct, gc=False):
    function: _Function


class Message(Struct, gc=False):
    """Or an item of a Responses request's `input`."""

    role: str | None = None
    content: Content = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    type: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    summary: Content = None
    output: Content = None
    parts: Content = None
    arguments: Raw = Raw()
    input: Raw = Raw()
    action: Raw = Raw()
    images: Raw = Raw()


class Tool(Struct, omit_defaults=True, gc=False):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    function: Raw = Raw()
    parameters: Raw = Raw()
    input_schema: Raw = Raw()
    format: Raw = Raw()
    tools: Raw = Raw()


class Rendering(Struct, gc=False):
    texts: list[str] = []
    _amount: Amount = msgspec.field(default_factory=Amount)  # of the field that is being added
    _media_left: int = _MAX_RENDERED_MEDIA

    def add_field(self, name: str, value: object) -> Amount:
        """Returns what that field of the body amounts to."""
        before, amount, self.texts = self.texts, self._amount, []
        if name in MEDIA_FIELDS:
            self._add_object({name: value})
        elif name not in SCHEMA_FIELDS:
            self._add(value)
        elif value:
            self._add_json(msgspec.json.encode(value))
        lengths = [0, *map(len, self.texts)]
        if max(lengths) >= MEDIA_BYTES or MEDIUM in self.texts:
            self._replace_base64()
            lengths = list(map(len, self.texts))
        amount.text += sum(lengths) / 4
        if wide := list(filterfalse(str.isascii, self.texts)):
            amount.non_ascii = (sum(map(len, _in_utf8(wide))) - sum(map(len, wide))) / 3
        self.texts, self._amount = before + self.texts, Amount()
        return amount

    def _add(self, value: Any) -> None:
        if isinstance(value, list):
            first = type(value[0]) if value else None
            if first is Block:
                self._add_blocks(value)
            elif first is Message:
                self._add_messages(value)
            elif first is int and str not in map(type, value):
                self._amount.token_ids += len(value)
            else:
                for item in value:
                    self._add(item)
        elif isinstance(value, str):
            self.texts.append(value)
        elif isinstance(value, Block):
            self._add_blocks(value)
        elif isinstance(value, dict):
            self._add_object(value)

    def _add_json(self, json: Raw | bytes) -> None:
        """A schema or a call's arguments, which reach the model as JSON."""
        if json and memoryview(json)[0] != _QUOTE:
            # With a slash for each quote it is one valid string, whose escapes can be decoded.
            json = b'"%b"' % msgspec.json.format(json, indent=-1).replace(b'"', b"/")
        self.texts.append(_decode_string(json) if json else "")

    def _add_messages(self, messages: list[Message]) -> None:
        append = self.texts.append
        for message in messages:
            if message.role:
                append(message.role)
            elif not message.type:
                raise msgspec.ValidationError("Not a message of a known API")
            if thought := message.reasoning_content or message.reasoning or message.thinking:
                append(thought)
            if message.name:
                append(message.name)
            if message.images:
                images = msgspec.json.format(message.images, indent=-1)
                self._add_medium(xxh3_64_hexdigest(images), count=images.count(b'"') // 2)
            content = message.content or message.output or message.summary or message.parts
            if type(content) is str:
                append(content)
            elif content:
                self._add_blocks(content)
            elif json := message.arguments or message.input or message.action:
                self._add_json(json)
            if message.function_call:
                message.tool_calls = [_Call(message.function_call)]
            for call in message.tool_calls or ():
                append(call.function.name)
                self._add_json(call.function.arguments)

    def _add_blocks(self, blocks: Any) -> None:
        for block in blocks if type(blocks) is list else (blocks,):
            if text := block.text or block.thinking:
                if not text.startswith(_BILLING_BLOCK):
                    self.texts.append(text)
            elif type(block.content) is str:
                self.texts.append(block.content)
            elif block.content:
                self._add_blocks(block.content)
            elif block.name:
                self.texts.append(block.name)
                self._add_json(block.input)
            elif isinstance(block.source, _Source) and block.source.type == "text":
                self._add_json(block.source.data)
            elif block.type in _MEDIA_TYPES:
                self._add_medium(block)

    def _add_object(self, fields: dict[str, Any]) -> None:
        kind = fields.get("type")
        if kind == "document" or not (isinstance(kind, str) and kind in _MEDIA_TYPES):
            for key, value in fields.items():
                if key in MEDIA_FIELDS:
                    for medium in _flattened(value):
                        self._add_medium(medium)
                elif key not in _UNREAD_KEYS and kind != "redacted_thinking":
                    self._add(value)
        else:
            self._add_medium(fields)

    def _add_medium(self, medium: object, count: int = 1) -> None:
        """Its digest stands for it, padded to about its tokens."""
        self._amount.media += count
        if padded := min(count, self._media_left):
            self._media_left -= padded
            digest = xxh3_64_hexdigest(msgspec.json.encode(medium))
            self.texts += digest, *[_PADDING] * padded
            self._amount.text -= (len(digest) + padded * len(_PADDING)) / 4

    def _replace_base64(self) -> None:
        texts, self.texts = self.texts, []
        for text in texts:
            if text == MEDIUM or (len(text) >= MEDIA_BYTES and is_base64(text)):
                self._add_medium(text)
            else:
                self.texts.append(text)


_decode_string = msgspec.json.Decoder(str).decode


def _flattened(media: object) -> list[object]:
    """One medium, a list of them, or such a list for each prompt."""
    if isinstance(media, list):
        return [medium for item in media for medium in _flattened(item)]
    return [] if media is None else [media]


def _in_utf8(texts: list[str]) -> Iterator[bytes]:
    """Many short texts at a time, and a long one in slices, so that none is copied whole."""
    for start in range(0, len(texts), _BATCH_TEXTS):
        batch = texts[start : start + _BATCH_TEXTS]
        for text in ["".join(batch)] if sum(map(len, batch)) <= _BATCH_CHARACTERS else batch:
            for at in range(0, len(text), _BATCH_CHARACTERS):
                yield text[at : at + _BATCH_CHARACTERS].encode()


def pieces(scope: object, token_ids: Iterable[bytes], texts: list[str]) -> "array[int]":
    """Each hash covers all the text before it too. Prompts of different scopes share none."""
    hashes, rest = array("Q"), b""
    digest = xxh3_64_intdigest(msgspec.json.encode(scope), _PROCESS_KEY)
    for more in chain(token_ids, _in_utf8(texts)):
        text = memoryview(rest + more)
        end = len(text) - len(text) % PIECE_BYTES
        whole, rest = _PIECE.iter_unpack(text[:end]), bytes(text[end:])
        hashes.fromlist([digest := xxh3_64_intdigest(piece, digest) for (piece,) in whole])
    return hashes
