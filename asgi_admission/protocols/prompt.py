"""What a request's body says about its size. Any bytes give an answer, for bounded work."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Raw, Struct

from ..gate.ticket import Size
from . import compression, large_json, multipart
from .prompt_parts import MEDIA_FIELDS, Measurer, Part, as_text, has_media
from .tokens import MEDIA_BYTES, rough_tokens

SMALL_BODY = 64 << 10  # up to here a body is quick to read, even if it inflates
UNREADABLE = (msgspec.MsgspecError, RecursionError, ValueError)

_MEDIA_TOKENS = 1000  # an image, a clip or a file, until replies tell better
_MAX_UNKNOWN_TOKENS = 32_768  # an upload is not text: its bytes must not count as millions
_MAX_CAP = 10_000_000
_MAX_CHOICES = 10_000
_MAX_STRINGS = 100_000
_MAX_OPTION_BYTES = MEDIA_BYTES  # a longer string has been abridged
_MAX_NEST_BYTES = 64 << 10
_MAX_INFLATED = 128 << 20
_MAX_INFLATION = 32
_INFLATED_JSON = 640 << 10  # beyond the compressed length, without its long strings

# Each of these holds one prompt, or a list of them.
_BATCH_FIELDS = (
    *("prompt", "input", "inputs", "text", "texts", "input_ids", "token_ids"),
    *("prompt_embeds", "input_embeds"),
)
# In scoring, each of the second kind makes a prompt together with the first.
_QUERY_FIELDS = ("query", "queries", "text_1", "data_1", "state")
_CANDIDATE_FIELDS = ("documents", "items", "text_2", "data_2", "questions")
_CONTEXT_FIELDS = (
    *("messages", "instances", "system", "instructions", "instruction", "instruct", "suffix"),
    *("context", "content_parts", "previous_input_messages", *sorted(MEDIA_FIELDS)),
)
_ATTACHMENT_FIELDS = ("image", "audio", "video")  # alone, these show no prompt
_SCHEMA_FIELDS = ("tools", "functions")
_CAP_FIELDS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("num_predict", "n_predict"),
)
_NESTS = ("sampling_params", "options", "parameters")
_OPTION_FIELDS = frozenset(
    (
        *("model", "n", "stream", "ignore_eos", "background", "service_tier", "priority"),
        *("truncate_prompt_tokens", *_CAP_FIELDS, *_NESTS),
    )
)
_PROMPT_FIELDS = (*_BATCH_FIELDS, *_QUERY_FIELDS, *_CANDIDATE_FIELDS, *_CONTEXT_FIELDS)
_FIELDS = (*_PROMPT_FIELDS, *_ATTACHMENT_FIELDS, *_SCHEMA_FIELDS, *sorted(_OPTION_FIELDS))

_STREAM_UNLESS_TOLD = ("/api/chat", "/api/generate")  # Ollama's
_GENERATE_NOTHING = (
    *("/embeddings", "/embed", "/encode", "/pooling", "/classify", "/score", "/rerank"),
    *("/generative_scoring", "/v1/decisions", "/v1/systemone"),
)
_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}\{")
_NAMES_A_PROMPT = re.compile(rf'"(?:{"|".join(_PROMPT_FIELDS)})"\s{{0,8}}:'.encode())

# Inside a string its quotes would be escaped, so a prompt's text cannot match.
_OPTION = re.compile(
    rf'"({"|".join(sorted(_OPTION_FIELDS))})"\s{{0,8}}:\s{{0,8}}'.encode()
    + rb'(true|false|-?\d{1,18}|"[ !#-\[\]-~]{0,256}")(?=[\s,}])'
)

# Fields stay undecoded until they are known to be of a harmless size.
_decode_fields = msgspec.json.Decoder(
    TypedDict("_Fields", dict.fromkeys(_FIELDS, Raw), total=False)  # type: ignore[operator]
).decode


class Prompt(Struct, frozen=True, gc=False):
    size: Size
    model: str | None = None
    stream: bool | None = None
    in_background: bool = False
    service_tier: str | None = None
    priority: int | None = None  # the body's own, in the engine's direction
    pieces: Sequence[int] = ()  # see `Ticket`
    previous_response_id: str | None = None


def read_prompt(body: large_json.Buffer, path: str, content_encoding: str = "") -> Prompt:
    path = path.rstrip("/")
    if not content_encoding and len(body) <= SMALL_BODY and path.endswith("/chat/completions"):
        prompt = _read_usual_chat(body)
        if prompt is not None:
            return prompt
    view = memoryview(body).cast("B")
    encoding = content_encoding.strip().lower()
    if encoding in compression.ENCODINGS and (prompt := _read_compressed(view, encoding, path)):
        return prompt
    if not _OBJECT.match(view):
        return _read_upload(view, path)
    if len(view) < MEDIA_BYTES:
        return _read_json(view.toreadonly(), len(view), len(view), view, path)
    abridged = large_json.Abridged(large_json.blocks(view), _MAX_STRINGS)
    return _read_json(
        abridged.json, abridged.bytes_read, len(view), view[-large_json.END_BYTES :], path
    )


def _read_compressed(body: memoryview, encoding: str, path: str) -> Prompt | None:
    """None if it is not what its header says, as when a middleware before us has inflated it."""
    # The work follows the bytes that were sent, not those that they inflate to.
    length = max(len(body), SMALL_BODY)
    inflated = compression.Inflated(body, encoding, min(_MAX_INFLATION * length, _MAX_INFLATED))
    abridged = large_json.Abridged(
        blocks := iter(inflated),
        max_strings=min(length // 6, _MAX_STRINGS),
        max_bytes=min(length + _INFLATED_JSON, large_json.MAX_ABRIDGED),
    )
    if not abridged.bytes_read:
        return None
    end = inflated.end(blocks)
    return _read_json(abridged.json, abridged.bytes_read, inflated.likely_length, end, path)


def _read_upload(body: memoryview, path: str) -> Prompt:
    if (form := multipart.read_form(body)) is None:
        return _unknown(len(body) / 4, path)
    fields, files = form
    options: dict[str, Any] = {
        **fields,
        "stream": fields.get("stream", "").lower() in ("true", "1"),
    }
    return _prompt(Part(*rough_tokens(fields.get("prompt", "")), files), options, path)


def _read_json(
    json: large_json.Buffer, bytes_read: int, length: int, end: large_json.Buffer, path: str
) -> Prompt:
    """`json` is the first `bytes_read` of a body of that `length` and `end`, perhaps abridged."""
    opening = _OBJECT.match(json)
    if opening is None:
        return _unknown(length / 4, path)
    json = memoryview(json)[opening.end() - 1 :]
    if bytes_read >= length:
        with contextlib.suppress(*UNREADABLE):
            return _read_fields(json, length, path)
        with contextlib.suppress(*UNREADABLE):  # half an emoji, as JavaScript's `slice` leaves it
            return _read_fields(large_json.without_surrogates(json), length, path)
    tokens = _tokens_by_length(json, length) + max(0, length - bytes_read) / 4
    if not _NAMES_A_PROMPT.search(json, 0, large_json.BLOCK):
        return _unknown(tokens, path)
    found = (*_OPTION.findall(json[: large_json.END_BYTES]), *_OPTION.findall(end))
    options = {name.decode(): _scalar(value) for name, value in found}
    return _prompt(Part(tokens, prompts=0), options, path, _generates(path))


def _scalar(json: bytes) -> object:
    return int(json) if json[-1:].isdigit() else msgspec.json.decode(json)


def _tokens_by_length(json: large_json.Buffer, length: int) -> float:
    whole = as_text(json)
    return min(whole.text + whole.media * _MEDIA_TOKENS, length / 4)


def _unknown(tokens: float, path: str) -> Prompt:
    return Prompt(Size(text=min(tokens, _MAX_UNKNOWN_TOKENS), generates=_generates(path)))


def _generates(path: str, fields: Iterable[str] = ()) -> bool:
    if path.endswith("/invocations"):  # vLLM tells the task from the fields
        return {"input", *_QUERY_FIELDS}.isdisjoint(fields) or "messages" in fields
    return not path.endswith(_GENERATE_NOTHING)


def _read_fields(json: large_json.Buffer, length: int, path: str) -> Prompt:
    fields: dict[str, Raw] = _decode_fields(json)
    options: dict[str, Any] = {}
    parts: dict[str, Part] = {}
    measurer = Measurer(len(json))
    for name, raw in fields.items():
        if name in _OPTION_FIELDS:
            limit = _MAX_NEST_BYTES if name in _NESTS else _MAX_OPTION_BYTES
            options[name] = msgspec.json.decode(raw) if len(raw) <= limit else None
        elif name in _SCHEMA_FIELDS:
            parts[name] = as_text(raw)
        else:
            parts[name] = measurer.measure(name, raw)
    generates = _generates(path, fields)
    whole = _together(parts, generates)
    # A client's own text can look like a note of what was left out.
    most = length * whole.prompts
    whole.text, whole.non_ascii = min(whole.text, most), min(whole.non_ascii, most)
    if not whole.prompts:
        whole = Part(min(_tokens_by_length(json, length), _MAX_UNKNOWN_TOKENS), prompts=0)
    return _prompt(whole, options, path, generates)


def _together(parts: dict[str, Part], generates: bool) -> Part:
    whole = Part(prompts=0)
    for name, part in parts.items():
        whole.add(part)
        if name == "instances" or (not generates and name in (*_CANDIDATE_FIELDS, "inputs")):
            prompts = part.items
        elif name in _BATCH_FIELDS or (name == "messages" and not part.is_of_strings):
            prompts = part.prompts
        else:
            prompts = min(part.prompts, name in _PROMPT_FIELDS)
        whole.prompts = max(whole.prompts, prompts)
    if not generates and not parts.keys().isdisjoint(_CANDIDATE_FIELDS):
        for name, part in parts.items():
            if name not in _CANDIDATE_FIELDS and (part.prompts == 1 or name in MEDIA_FIELDS):
                whole.add(part, max(whole.prompts - 1, 0))
    return whole


def _prompt(whole: Part, options: dict[str, Any], path: str, generates: bool = True) -> Prompt:
    prompts, each, cap, runs_to_cap = whole.prompts, 1, 0, False
    for place in _places(options) if generates else ():
        for name, value in place.items():
            if name == "n":
                each = max(each, _integer(value) or 0)
            elif name in _CAP_FIELDS:
                # Engines differ on which spelling wins, so a small one must not hide a large one.
                cap = max(cap, _integer(value) or 0)
            elif name == "ignore_eos":
                runs_to_cap |= value in (True, "true")
    kept = prompts * (_integer(options.get("truncate_prompt_tokens")) or 0)
    if 0 < kept < whole.text + whole.non_ascii + whole.token_ids:
        whole = Part(token_ids=kept)
    size = Size(
        text=whole.text,
        non_ascii=whole.non_ascii,
        media=whole.media * _MEDIA_TOKENS,
        token_ids=whole.token_ids,
        prompts=prompts,
        choices=min(max(prompts, 1) * each, _MAX_CHOICES) if generates else 1,
        max_tokens=cap if 0 < cap <= _MAX_CAP else None,
        runs_to_cap=runs_to_cap,
        generates=generates,
    )
    model, stream, tier = options.get("model"), options.get("stream"), options.get("service_tier")
    if stream is None:
        stream = path.endswith(_STREAM_UNLESS_TOLD)
    priority = _integer(options.get("priority"))
    return Prompt(
        size,
        model=model if isinstance(model, str) else None,
        stream=stream if isinstance(stream, bool) else None,
        in_background=options.get("background") is True and path.endswith("/responses"),
        service_tier=tier if isinstance(tier, str) else None,
        priority=priority if priority is not None and -(2**63) <= priority < 2**63 else None,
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


# Nearly every request is a chat of plain text. Its type forbids all else that the general reader
# would act on, so that either gives the same answer.


class _Message(Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str


_Cap = Annotated[int, msgspec.Meta(ge=1, le=_MAX_CAP)]
_USUAL_FIELDS: dict[str, tuple[Any, object]] = {
    "messages": (list[_Message], None),
    "tools": (Raw, Raw()),
    "model": (str | None, None),
    "max_tokens": (_Cap | None, None),
    "max_completion_tokens": (_Cap | None, None),
    "stream": (bool, False),
    "n": (Annotated[int, msgspec.Meta(ge=1, le=_MAX_CHOICES)], 1),
    "ignore_eos": (bool, False),
    "service_tier": (str | None, None),
    "priority": (Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)] | None, None),
}
_decode_chat = msgspec.json.Decoder(
    msgspec.defstruct(
        "_Chat",
        [
            *((name, *field) for name, field in _USUAL_FIELDS.items()),
            *((name, None, None) for name in _FIELDS if name not in _USUAL_FIELDS),
        ],
        gc=False,
    )
).decode


def _read_usual_chat(body: large_json.Buffer) -> Prompt | None:
    try:
        chat: Any = _decode_chat(body)
    except UNREADABLE:
        return None
    if chat.messages is None:
        return None
    texts = [text for message in chat.messages for text in (message.role, message.content)]
    whole = "".join(texts)
    if has_media(texts, whole):
        return None
    text, non_ascii = rough_tokens(whole)
    if chat.tools:
        tools = as_text(chat.tools)
        if tools.media or large_json.NOTE.encode() in bytes(chat.tools):
            return None
        text, non_ascii = text + tools.text, non_ascii + tools.non_ascii
    cap = max(chat.max_tokens or 0, chat.max_completion_tokens or 0) or None
    size = Size(
        text, non_ascii, prompts=1, choices=chat.n, max_tokens=cap, runs_to_cap=chat.ignore_eos
    )
    return Prompt(size, chat.model, chat.stream, False, chat.service_tier, chat.priority)
