"""A prompt as the text that a model reads, in its order, and the hashes of that text's pieces."""

import secrets
import struct
from array import array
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
_MAX_RENDERED_MEDIA = 250
_PIECE = struct.Struct(f"{PIECE_BYTES}s")
_BATCH, _SLICE = 64, 64 << 10
_PROCESS_KEY = secrets.randbits(64)
_BETWEEN = b",%d," % secrets.randbits(62)  # parts JSON values, and no client can guess it
_decode_strings = msgspec.json.Decoder(list[str]).decode

# The shapes of chat, Messages, Responses and Ollama. A field that is not named here is skipped,
# so ids, signatures and cache markers never count. Every list holds only objects: counting a
# body's braces then bounds what decoding it can make. Tuples of them, unlike lists, bring on no
# full run of the garbage collector.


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
    thinking: "str | tuple[Block, ...] | None" = None  # a list in Mistral's
    name: str | None = None
    input: Raw = Raw()
    content: "str | Block | tuple[Block, ...] | None" = None
    source: str | _Source | None = None
    image_url: str | _Source | None = None
    audio_url: str | _Source | None = None
    video_url: str | _Source | None = None
    input_audio: _Source | None = None
    file: _Source | None = None
    file_data: Raw = Raw()
    file_id: Raw = Raw()


Content = str | Block | tuple[Block, ...] | None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Raw = Raw()
    input: Raw = Raw()


class _Call(Struct, gc=False):
    function: _Function | None = None
    custom: _Function | None = None


class Message(Struct, gc=False):
    """Or an item of a Responses request's `input`."""

    role: str | None = None
    content: Content = None
    tool_calls: tuple[_Call, ...] | None = None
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
    function: "Tool | None" = None
    custom: "Tool | None" = None
    parameters: Raw = Raw()
    input_schema: Raw = Raw()
    format: Raw = Raw()
    tools: Raw = Raw()


class Pieces:
    """Each hash covers all the text before it too. Prompts of different scopes share none."""

    def __init__(self, scope: object) -> None:
        self.hashes = array("Q")
        self._digest = xxh3_64_intdigest(msgspec.json.encode(scope), _PROCESS_KEY)
        self._rest = b""

    def feed(self, more: bytes) -> None:
        text, digest = self._rest + more, self._digest
        end = len(text) - len(text) % PIECE_BYTES
        whole = _PIECE.iter_unpack(memoryview(text)[:end])
        self.hashes.fromlist([digest := xxh3_64_intdigest(piece, digest) for (piece,) in whole])
        self._rest, self._digest = text[end:], digest


class Rendering(Struct, gc=False):
    pieces: Pieces | None
    _media_left: int = _MAX_RENDERED_MEDIA
    # Of the field that is being added.
    _amount: Amount = msgspec.field(default_factory=Amount)
    _texts: list[Any] = []
    _jsons: list[int] = []  # where among the texts there is JSON, which is cheaper in bulk

    def add_field(self, name: str, value: object) -> Amount:
        """Returns what that field of the body amounts to."""
        self._amount = Amount()
        if name in MEDIA_FIELDS:
            self._add_object({name: value})
        elif name not in SCHEMA_FIELDS:
            self._add(value)
        elif value:
            self._add_json(msgspec.json.encode(value))
        if self.pieces and name == "input" and type(value) is str:
            self.pieces.feed(b"user")  # as the next turn will send it
        if self._texts:
            self._flush()
        return self._amount

    def _flush(self) -> None:
        if self._jsons:
            self._decode_jsons()
        self._read(self._texts)
        self._texts, self._jsons = [], []

    def _read(self, texts: list[str]) -> None:
        """Short ones together, and a long one in slices, so that none is copied whole."""
        if max(map(len, texts), default=0) < MEDIA_BYTES and MEDIUM not in texts:
            texts = ["".join(texts)]
        else:
            texts = [self._medium(text) if _is_medium(text) else text for text in texts]
        for text in texts:
            self._amount.text += len(text) / 4
            for at in range(0, len(text), _SLICE):
                utf8 = (characters := text[at : at + _SLICE]).encode()
                self._amount.non_ascii += (len(utf8) - len(characters)) / 3
                if self.pieces:
                    self.pieces.feed(utf8)

    def _add(self, value: Any) -> None:
        if isinstance(value, list):
            first = type(value[0]) if value else None
            if first is Message:
                while value:  # each is read and freed while the processor's cache still has it
                    self._add_messages(value[:_BATCH])
                    self._flush()
                    del value[:_BATCH]
            elif first is int and str not in map(type, value):
                self._amount.token_ids += len(value)
            else:
                for item in value:
                    self._add(item)
        elif isinstance(value, str):
            self._texts.append(value)
        elif isinstance(value, (Block, tuple)):
            self._add_blocks(value)
        elif isinstance(value, dict):
            self._add_object(value)

    def _add_json(self, json: Raw | bytes) -> None:
        """A schema or a call's arguments, which reach the model as JSON."""
        if json:
            self._jsons.append(len(self._texts))
            self._texts.append(json)

    def _decode_jsons(self) -> None:
        texts, places = self._texts, self._jsons
        json = b"[%b]" % _BETWEEN.join([texts[at] for at in places])
        json = msgspec.json.format(json, indent=-1)
        # With a slash for each quote, each is one valid string, whose escapes can be decoded.
        json = json.replace(b'"', b"/")
        json = json.replace(_BETWEEN, b'","')
        json = b"".join((b'["', memoryview(json)[1:-1], b'"]'))
        for at, text in zip(places, _decode_strings(json), strict=True):
            texts[at] = text

    def _add_messages(self, messages: list[Message]) -> None:
        append = self._texts.append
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
                append(self._medium(*_digest_and_count(message.images)))
            content = message.content or message.output or message.summary or message.parts
            if type(content) is str:
                append(content)
            elif content:
                self._add_blocks(content)
            elif message.type:
                self._add_json(message.arguments or message.input or message.action)
            if message.function_call:
                message.tool_calls = (_Call(message.function_call),)
            if message.tool_calls:
                for call in message.tool_calls:
                    if function := call.function or call.custom:
                        append(function.name or "")
                        self._add_json(function.arguments or function.input)

    def _add_blocks(self, blocks: Any) -> None:
        for block in blocks if type(blocks) is tuple else (blocks,):
            content = block.text or block.content or block.thinking
            if type(content) is str:
                if not (block.text and content.startswith(_BILLING_BLOCK)):
                    self._texts.append(content)
            elif content:
                self._add_blocks(content)
            elif block.name:
                self._texts.append(block.name)
                self._add_json(block.input)
            elif isinstance(block.source, _Source) and block.source.type == "text":
                self._add_json(block.source.data)
            elif block.type in _MEDIA_TYPES:
                self._texts.append(self._medium(block))

    def _add_object(self, fields: dict[str, Any]) -> None:
        kind = fields.get("type")
        if kind == "document" or not (isinstance(kind, str) and kind in _MEDIA_TYPES):
            for key, value in fields.items():
                if key in MEDIA_FIELDS:
                    self._texts += map(self._medium, _flattened(value))
                elif key not in _UNREAD_KEYS and kind != "redacted_thinking":
                    self._add(value)
        else:
            self._texts.append(self._medium(fields))

    def _medium(self, medium: object, count: int = 1) -> str:
        """Counts it. Its digest stands for it, padded to about its tokens."""
        self._amount.media += count
        if not (padded := min(count, self._media_left if self.pieces else 0)):
            return ""
        self._media_left -= padded
        text = xxh3_64_hexdigest(msgspec.json.encode(medium)).ljust(4 * MEDIA_TOKENS * padded)
        self._amount.text -= len(text) / 4
        return text


def _digest_and_count(strings: Raw) -> tuple[str, int]:
    json = msgspec.json.format(strings, indent=-1)
    return xxh3_64_hexdigest(json), json.count(b'"') // 2


def _is_medium(text: str) -> bool:
    return text == MEDIUM or (len(text) >= MEDIA_BYTES and is_base64(text))


def _flattened(media: object) -> list[object]:
    """One medium, a list of them, or such a list for each prompt."""
    if isinstance(media, list):
        return [medium for item in media for medium in _flattened(item)]
    return [] if media is None else [media]
