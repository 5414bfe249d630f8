"""What a request's body says about its size. Any bytes give an answer, for bounded work."""

import contextlib
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypedDict

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from ..gate.ticket import Size
from . import large_json, multipart
from .compression import ZLIB_ENCODINGS, Inflated
from .large_json import BLOCK, MAX_DECODED, Outline, blocks
from .rendering import MEDIA_FIELDS, SCHEMA_FIELDS, Content, Message, Pieces, Rendering, Tool
from .tokens import MAX_ID, MEDIA_TOKENS, Amount, rough_tokens

UNREADABLE = (msgspec.MsgspecError, RecursionError, ValueError)

_MAX_UNKNOWN_TOKENS = 32_768  # an upload is not text: its bytes must not count as millions
_MAX_CAP = 10_000_000
_MAX_CHOICES = 10_000
_MAX_STRINGS = 100_000
_MAX_FIELD_STRINGS = 10_000
_FREE_OBJECTS, _BYTES_AN_OBJECT = 8192, 128
_MAX_UNTYPED_BYTES = 64 << 10  # of a body's prompt, or of one nest of options
_MAX_OPTION_BYTES = 8 << 10
_MAX_REPAIRS = 10_000
_MAX_HASHED = 16 << 20
_MAX_INFLATION, _MIN_INFLATED, _MAX_INFLATED = 32, 2 << 20, 128 << 20
_INFLATED_JSON = 640 << 10  # held beyond the compressed length

# Each of these holds one prompt, or a list of them.
_BATCH_FIELDS = (
    *("messages", "prompt", "input", "inputs", "text", "texts", "content", "input_ids"),
    *("token_ids", "prompt_embeds", "input_embeds"),
)
# In scoring, each of the second kind makes a prompt together with the first.
_QUERY_FIELDS = ("query", "queries", "text_1", "data_1", "state")
_CANDIDATE_FIELDS = ("documents", "items", "text_2", "data_2", "questions")
_CONTEXT_FIELDS = (
    *("system", "instructions", "instruction", "instruct", "context", "previous_input_messages"),
    *("content_parts", "input_extra", "input_prefix", "input_suffix", "suffix", *MEDIA_FIELDS),
)
_PROMPT_FIELDS = (*_CONTEXT_FIELDS, *_QUERY_FIELDS, *_CANDIDATE_FIELDS, *_BATCH_FIELDS, "instances")
_ATTACHMENT_FIELDS = (*SCHEMA_FIELDS, "image", "audio", "video")  # alone, these show no prompt

_CAPS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("num_predict", "n_predict"),
)
_FLOORS = ("min_tokens", "min_new_tokens")
_CHOICES = ("n", "n_cmpl", "beam_width")
_NESTS = ("sampling_params", "options", "parameters")
# Prompts that differ in any of these share nothing in a cache.
_SCOPES = ("model", "lora", "lora_path", "cache_salt", "extra_key", "previous_response_id")
_OPTIONS = {
    *("stream", "ignore_eos", "background", "service_tier", "priority", "truncate_prompt_tokens"),
    *(*_CAPS, *_FLOORS, *_CHOICES, *_SCOPES, *_NESTS),
}
_FIELDS = (*_ATTACHMENT_FIELDS, *_PROMPT_FIELDS, *_OPTIONS)
_READING_ORDER = {name: place for place, name in enumerate(_FIELDS)}


_STREAM_UNLESS_TOLD = ("/api/chat", "/api/generate")  # Ollama's
_GENERATE_NOTHING = (
    *("/embeddings", "/embedding", "/embed", "/encode", "/pooling", "/classify", "/score"),
    *("/rerank", "/reranking", "/generative_scoring", "/v1/decisions", "/v1/systemone"),
)
_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}\{")
_NAMES_A_PROMPT = re.compile(rf'"(?:{"|".join(_PROMPT_FIELDS)})"\s{{0,8}}:'.encode())
# Inside a string its quotes would be escaped, so a prompt's text cannot match.
_OPTION = re.compile(
    rf'"({"|".join(_OPTIONS)})"\s{{0,8}}:\s{{0,8}}'.encode()
    + rb'(true|false|-?[1-9]\d{0,17}|0|"[ !#-\[\]-~]{0,256}")(?=[\s,}])'
)
_HALF_AN_EMOJI = re.compile(  # as JavaScript's `slice` leaves it
    rb"\\u[dD](?:(?=[89abAB]..(?!\\u[dD][c-fC-F]))|(?<!\\u[dD][89abAB]..\\u[dD])(?=[c-fC-F]))"
)


def _decoder(**types: object) -> Any:
    """Other fields stay undecoded until they are known to be of a harmless size."""
    fields = dict.fromkeys(_FIELDS, Raw) | types
    return msgspec.json.Decoder(TypedDict("_Body", fields, total=False)).decode  # type: ignore[operator]


_decode_fields = _decoder()
_decode_conversation = _decoder(
    tools=list[Tool] | None,
    system=Content,
    messages=list[Message] | None,
    input=str | list[Message] | None,
)
_decode_one_text = msgspec.json.Decoder(str | tuple[str]).decode


class Prompt(Struct, frozen=True, gc=False):
    size: Size
    model: str | None = None
    stream: bool | None = None
    in_background: bool = False
    service_tier: str | None = None
    priority: int | None = None  # the body's own, in the engine's direction
    pieces: Sequence[int] = ()  # see `Ticket`
    previous_response_id: str | None = None


def bytes_to_read(body: bytes, content_encoding: str) -> int:
    """At most."""
    return len(body) * _MAX_INFLATION if content_encoding else len(body)


def is_quick_to_read(body: bytes, content_encoding: str) -> bool:
    """Too quick to be worth a thread."""
    return bytes_to_read(body, content_encoding) <= MAX_DECODED


def read_prompt(body: bytes, path: str, content_encoding: str = "", hashes: bool = False) -> Prompt:
    path, encoding = path.rstrip("/"), content_encoding.strip().lower()
    if encoding == "zstd" or encoding in ZLIB_ENCODINGS:
        # The work follows the bytes that were sent, not those that they inflate to.
        limit = min(max(_MAX_INFLATION * len(body), _MIN_INFLATED), _MAX_INFLATED)
        inflated, start = Inflated(body, encoding, limit), []
        room = most = min(len(body) + _INFLATED_JSON, MAX_DECODED)
        for block in inflated:
            start.append(block)
            if (room := room - len(block)) < 0:
                outline = Outline(chain(start, inflated), min(limit // 192, _MAX_STRINGS), most)
                start.clear()
                return _read_outline(outline, *inflated.length_and_end(), path)
        body = b"".join(start) or body  # a middleware before us may have inflated it
    if not _OBJECT.match(body):
        return _read_upload(body, path)
    if len(body) <= MAX_DECODED:
        return _read_json(body, path, hashes) or _read_by_length(
            Outline(blocks(body), _MAX_FIELD_STRINGS), len(body), body[-BLOCK:], path
        )
    prompt = _read_outline(Outline(blocks(body), _MAX_STRINGS), len(body), body[-BLOCK:], path)
    # Screenshots and signatures make a conversation large, but are not decoded.
    has_little_text = prompt.size.prompts == 1 and 4 * prompt.size.text <= MAX_DECODED
    if hashes and has_little_text and len(body) <= _MAX_HASHED:
        return _read_json(body, path, hashes) or prompt
    return prompt


def _read_upload(body: bytes, path: str) -> Prompt:
    if (form := multipart.read_form(memoryview(body))) is None:
        return _unknown(Amount(len(body) / 4), path)
    fields, files = form
    options = {**fields, "stream": fields.get("stream", "").lower() in ("true", "1")}
    return _prompt(Amount(*rough_tokens(fields.get("prompt", "")), files), 1, options, path)


def _read_outline(outline: Outline, length: int, end: bytes, path: str) -> Prompt:
    is_whole = outline.bytes_read == length
    prompt = _read_json(bytes(outline.json), path, False, outline.left_out) if is_whole else None
    return prompt or _read_by_length(outline, length, end, path)


def _read_by_length(outline: Outline, length: int, end: bytes, path: str) -> Prompt:
    """Of a body that cannot be decoded, only the two ends are searched for options."""
    if not _NAMES_A_PROMPT.search(outline.json, 0, 4 * BLOCK):
        return _unknown(outline.amount(length), path)
    found = (*_OPTION.findall(outline.json, 0, BLOCK), *_OPTION.findall(end))
    options = {name.decode(): msgspec.json.decode(value) for name, value in found}
    return _prompt(outline.amount(length), 0, options, path, _generates(path))


def _unknown(amount: Amount, path: str) -> Prompt:
    return Prompt(Size(text=_unknown_tokens(amount), generates=_generates(path)))


def _unknown_tokens(amount: Amount) -> float:
    return min(amount.text + amount.media * MEDIA_TOKENS, _MAX_UNKNOWN_TOKENS)


def _generates(path: str, fields: Iterable[str] = ()) -> bool:
    if path.endswith("/invocations"):  # vLLM tells the task from the fields
        return {"input", *_QUERY_FIELDS}.isdisjoint(fields) or "messages" in fields
    return not path.endswith(_GENERATE_NOTHING)


def _read_json(
    json: bytes, path: str, hashes: bool, left_out: Amount | None = None
) -> Prompt | None:
    """None if it is not JSON."""
    json = json.removeprefix(BOM_UTF8)
    try:
        return _read_fields(json, path, hashes, left_out)
    except UNREADABLE:
        json = json.replace(b"\\\\", b"\1\1")  # an escaped backslash begins no escape
    json, repairs = _HALF_AN_EMOJI.subn(rb"\\uf", json, _MAX_REPAIRS)
    json = json.replace(b"\1\1", b"\\\\")
    with contextlib.suppress(*UNREADABLE):
        return _read_fields(json, path, hashes, left_out) if repairs else None
    return None


def _read_fields(json: bytes, path: str, hashes: bool, left_out: Amount | None) -> Prompt:
    most_objects = _FREE_OBJECTS + len(json) // _BYTES_AN_OBJECT
    is_crowded = len(json) > most_objects and large_json.has_more_objects(json, most_objects)
    if not (is_crowded or path.endswith(_GENERATE_NOTHING)):
        try:
            return _Body(json, left_out).read(_decode_conversation(json), path, hashes)
        except msgspec.ValidationError:
            pass  # a batch, or some other API
    return _Body(json, left_out).read(_decode_fields(json), path, hashes=False)


class _Field(Struct, gc=False):
    amount: Amount
    items: int = 1  # 0: it holds nothing
    kind: type | None = None  # of the first item, if it is a list

    def prompts(self, name: str, generates: bool) -> int:
        if name == "instances" or (not generates and name in (*_CANDIDATE_FIELDS, "inputs")):
            return self.items
        is_batch = self.kind is list or (self.kind is str and name != "messages")
        if is_batch and name in _BATCH_FIELDS:
            return self.items
        return min(self.items, name in _PROMPT_FIELDS)


class _Body(Struct, gc=False):
    _json: bytes
    _left_out: Amount | None
    _untyped_bytes_left: int = _MAX_UNTYPED_BYTES

    def read(self, values: dict[str, Any], path: str, hashes: bool) -> Prompt:
        generates, options = _generates(path, values), {}
        for name in _OPTIONS.intersection(values):
            raw = values.pop(name)
            is_small = len(raw) <= (_MAX_UNTYPED_BYTES if name in _NESTS else _MAX_OPTION_BYTES)
            options[name] = msgspec.json.decode(raw) if is_small else raw
        pieces = Pieces([options.get(name) or None for name in _SCOPES]) if hashes else None
        rendering = Rendering(pieces)
        fields = {
            name: self._measure(name, values.pop(name), rendering)
            for name in sorted(values, key=_READING_ORDER.__getitem__)
        }
        whole, prompts = _together(fields, generates)
        if not prompts:
            whole = Outline(blocks(self._json), _MAX_FIELD_STRINGS).amount(len(self._json))
        if self._left_out:
            whole.add(self._left_out)
        if not prompts:
            whole = Amount(_unknown_tokens(whole))
        prompt = _prompt(whole, prompts, options, path, generates)
        if rendering.pieces and generates and prompts == 1:
            return replace(prompt, pieces=rendering.pieces.hashes)
        return prompt

    def _measure(self, name: str, value: Any, rendering: Rendering) -> _Field:
        if isinstance(value, Raw):
            if numbers := large_json.numbers(value):
                if rendering.pieces and numbers[0].token_ids:
                    for digits in large_json.digits(value):
                        rendering.pieces.feed(digits)
                else:
                    rendering.pieces = None
                return _Field(*numbers, list)
            if (value := self._decoded(raw := value)) is raw:
                rendering.pieces = None
                amount = Outline(blocks(raw), _MAX_FIELD_STRINGS).amount(len(raw))
                return _Field(amount, *large_json.list_items(raw))
        if name == "text" and isinstance(value, dict):  # in Responses, the output's format
            value = None
        items, kind = int(isinstance(value, (str, list, tuple, dict))), None
        if value and isinstance(value, (list, tuple)):
            items, kind = len(value), type(value[0])
        elif value and name == "questions" and isinstance(value, dict):
            items = len(value)
        return _Field(rendering.add_field(name, value), items, kind)

    def _decoded(self, raw: Raw) -> object:
        """It stays as it is if it could hold too many values."""
        if len(raw) <= self._untyped_bytes_left:
            self._untyped_bytes_left -= len(raw)
            return msgspec.json.decode(raw)
        try:
            text = _decode_one_text(raw)
        except msgspec.ValidationError:
            return raw
        return text if isinstance(text, str) else text[0]


def _together(fields: dict[str, _Field], generates: bool) -> tuple[Amount, int]:
    """With the number of prompts."""
    whole, prompts = Amount(), 0
    for name, field in fields.items():
        whole.add(field.amount)
        prompts = max(prompts, field.prompts(name, generates))
    if not generates and not fields.keys().isdisjoint(_CANDIDATE_FIELDS):
        for name, field in fields.items():
            is_shared = field.items == 1 or field.kind is dict or name in MEDIA_FIELDS
            if is_shared and name not in _CANDIDATE_FIELDS:
                whole.add(field.amount, max(prompts - 1, 0))
    return whole, prompts


def _prompt(
    whole: Amount, prompts: int, options: dict[str, Any], path: str, generates: bool = True
) -> Prompt:
    cap, floor, each, runs_to_cap = 0, 0, 1, False
    for place in _places(options) if generates else ():
        # Engines differ on which spelling wins, so a small one must not hide a large one.
        for name, value in place.items():
            if name in _CAPS:
                cap = max(cap, _integer(value) or 0)
            elif name in _FLOORS:
                floor = max(floor, _integer(value) or 0)
            elif name in _CHOICES:
                each = max(each, _integer(value) or 0)
            elif name == "ignore_eos":
                runs_to_cap |= value in (True, "true")
    if "truncate_prompt_tokens" in options:
        kept = prompts * (_integer(options["truncate_prompt_tokens"]) or 0)
        if 0 < kept < whole.text + whole.non_ascii + whole.token_ids:
            whole = Amount(token_ids=kept)
    size = Size(
        text=whole.text,
        non_ascii=whole.non_ascii,
        media=whole.media * MEDIA_TOKENS,
        token_ids=int(whole.token_ids),
        prompts=prompts,
        choices=min(max(prompts, 1) * each, _MAX_CHOICES) if generates else 1,
        max_tokens=cap if 0 < cap <= _MAX_CAP else None,
        min_tokens=floor if floor <= _MAX_CAP else 0,
        runs_to_cap=runs_to_cap,
        generates=generates,
    )
    model, stream, tier = options.get("model"), options.get("stream"), options.get("service_tier")
    if stream is None:
        stream = path.endswith(_STREAM_UNLESS_TOLD)
    priority = _integer(options["priority"]) if "priority" in options else None
    previous = options.get("previous_response_id")
    return Prompt(
        size,
        model=model if isinstance(model, str) else None,
        stream=stream if isinstance(stream, bool) else None,
        in_background=options.get("background") is True and path.endswith("/responses"),
        service_tier=tier if isinstance(tier, str) else None,
        priority=priority if priority is not None and -(2**63) <= priority < 2**63 else None,
        previous_response_id=previous[:MAX_ID] if previous and isinstance(previous, str) else None,
    )


def _places(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Where options can be: at the top, or nested."""
    places = [options]
    for nest in filter(None, map(options.get, _NESTS)):
        batch = nest if isinstance(nest, list) else [nest]  # SGLang: a list for a batch
        places += [place for place in batch if isinstance(place, dict)]
    return places


def _integer(value: object) -> int | None:
    """As the engines' validation reads it, which also takes `"16"` and `16.0`."""
    if type(value) is int:
        return value
    if not isinstance(value, (float, str)):
        return None
    try:
        return int(float(value))
    except (ValueError, OverflowError):
        return None
