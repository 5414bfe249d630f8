"""What a request's body says about its size. Any bytes give an answer."""

import contextlib
import re
from typing import Any, TypedDict

import msgspec

from ..scheduler.ticket import Size
from . import large_json
from .tokens import rough_tokens

_MEDIA_TOKENS = 1000  # an image, a clip or a file, until replies tell better
_MAX_VALUES = 50_000  # with more than this, a field is measured by its bytes
_MAX_CAP = 10_000_000
_MAX_CHOICES = 10_000
_MAX_OPTION_BYTES = 65_536
_MAX_MENDED_BYTES = 4 << 20
_SURROGATE = re.compile(rb"\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)

# Each of these holds one prompt, or a list of them.
_BATCH_FIELDS = ("prompt", "input", "inputs", "text", "texts", "input_ids", "token_ids")
_CONTEXT_FIELDS = (
    *("messages", "system", "instructions", "suffix", "query", "documents", "text_1", "text_2"),
    *("items", "images", "image_data", "audio_data", "video_data"),
)
_SCHEMA_FIELDS = ("tools", "functions")
_CAP_FIELDS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("num_predict", "n_predict"),
)
_NESTS = ("sampling_params", "options", "parameters")
_SWITCHES = ("stream", "ignore_eos", "background")
_OPTION_FIELDS = ("model", "n", "best_of", *_SWITCHES, *_CAP_FIELDS, *_NESTS)
_MEDIA_FIELDS = frozenset(("images", "image_data", "audio_data", "video_data"))
_MEDIA_TYPES = frozenset(
    (
        *("image", "image_url", "input_image", "image_embeds", "audio", "audio_url"),
        *("input_audio", "video", "video_url", "file", "input_file", "base64", "url"),
    )
)

# Fields stay undecoded until they are known to be of a harmless size.
_FIELDS = (*_BATCH_FIELDS, *_CONTEXT_FIELDS, *_SCHEMA_FIELDS, *_OPTION_FIELDS)
_decode_fields = msgspec.json.Decoder(
    TypedDict("_Fields", dict.fromkeys(_FIELDS, msgspec.Raw), total=False)  # type: ignore[operator]
).decode
UNREADABLE = (msgspec.MsgspecError, RecursionError, ValueError)


class Prompt(msgspec.Struct, frozen=True, gc=False):
    size: Size
    model: str | None = None
    stream: bool | None = None
    in_background: bool = False


_STREAM_UNLESS_TOLD = ("/api/chat", "/api/generate")  # Ollama's


def read_prompt(body: bytes, path: str) -> Prompt:
    body = body.removeprefix(b"\xef\xbb\xbf")
    with contextlib.suppress(*UNREADABLE):
        return _read(_decode_fields(body), len(body), path)
    if len(body) <= _MAX_MENDED_BYTES:
        with contextlib.suppress(*UNREADABLE):  # half an emoji, as JavaScript's `slice` leaves it
            return _read(_decode_fields(_SURROGATE.sub(rb"\\ufffd", body)), len(body), path)
    return Prompt(Size(text=_unread_tokens(len(body))))


def _unread_tokens(body_bytes: int) -> float:
    # An upload is not text: its bytes must not count as millions of tokens.
    return min(body_bytes / 4, 32_768)


def _read(fields: dict[str, msgspec.Raw], body_bytes: int, path: str) -> Prompt:
    options: dict[str, Any] = {}
    tally, prompts = _Tally(), 0
    for name, raw in fields.items():
        if name in _OPTION_FIELDS:
            options[name] = msgspec.json.decode(raw) if len(raw) <= _MAX_OPTION_BYTES else None
        elif name in _SCHEMA_FIELDS:
            tally.text += len(raw) / 4  # a schema reaches the model as JSON
        else:
            prompts = max(prompts, _batch_size(name, tally.add_field(name, raw)))

    places = _places(options)
    each = max(_numbers(places, ("n", "best_of")), default=1)
    # Engines differ on which spelling wins, so a small one must not hide a large one.
    cap = max(_numbers(places, _CAP_FIELDS), default=None)
    size = Size(
        text=tally.text if prompts else _unread_tokens(body_bytes),
        non_ascii=tally.non_ascii,
        media=tally.media * _MEDIA_TOKENS,
        token_ids=tally.token_ids,
        prompts=prompts,
        choices=min(max(prompts, 1) * each, _MAX_CHOICES),
        max_tokens=cap if cap and cap <= _MAX_CAP else None,
        runs_to_cap=True in _values(places, ("ignore_eos",)),
    )
    model, stream = options.get("model"), options.get("stream")
    if stream is None:
        stream = path.endswith(_STREAM_UNLESS_TOLD)
    return Prompt(
        size,
        model=model if isinstance(model, str) else None,
        stream=stream if isinstance(stream, bool) else None,
        in_background=options.get("background") is True and path.endswith("/responses"),
    )


def _places(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Where options can be: at the top, or nested."""
    places: list[object] = [options]
    for nest in filter(None, map(options.get, _NESTS)):
        places.extend(nest if isinstance(nest, list) else [nest])  # SGLang: a list for a batch
    return [place for place in places if isinstance(place, dict)]


def _values(places: list[dict[str, Any]], names: tuple[str, ...]) -> list[object]:
    return [place[name] for place in places for name in names if name in place]


def _numbers(places: list[dict[str, Any]], names: tuple[str, ...]) -> list[int]:
    return [number for number in map(_positive, _values(places, names)) if number]


def _positive(value: object) -> int | None:
    """As the engines' validation reads it, which also takes `"16"` and `16.0`."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = int(float(value))
    except (ValueError, OverflowError):
        return None
    return number if number > 0 else None


def _batch_size(name: str, value: object) -> int:
    if isinstance(value, list) and value:
        if name in _BATCH_FIELDS and isinstance(value[0], str | list):
            return len(value)
        if name == "messages" and isinstance(value[0], list):
            return len(value)
    return 1 if isinstance(value, str | list | dict) else 0


class _Tally:
    def __init__(self) -> None:
        self.text = self.non_ascii = 0.0
        self.media = self.token_ids = 0

    def add_field(self, name: str, raw: msgspec.Raw) -> object:
        opening = large_json.start_of(raw, 64)
        is_few = len(raw) <= _MAX_VALUES or opening.startswith(b'"')
        if is_few or large_json.count(raw, b",", b"[") <= _MAX_VALUES:
            value = large_json.decode_abridged(raw)
            self._walk({name: value})
            return value
        if large_json.count(raw, b'"'):
            self.text += len(raw) / 4
        else:
            self.token_ids += large_json.count(raw, b",") + 1
        # It stands for a batch as large as any that we count, or for one prompt.
        return [""] * _MAX_CHOICES if opening[1:].lstrip().startswith(b'"') else []

    def _walk(self, root: object) -> None:
        pending = [root]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                self._add_text(value)
            elif isinstance(value, list):
                if value and type(value[0]) is int:
                    self.token_ids += len(value)
                else:
                    pending.extend(value)
            elif isinstance(value, dict):
                kind = value.get("type")
                if isinstance(kind, str) and kind in _MEDIA_TYPES:
                    self.media += 1
                    continue
                for key, inner in value.items():
                    if key in _MEDIA_FIELDS:
                        self.media += len(inner) if isinstance(inner, list) else inner is not None
                    elif key != "type":
                        pending.append(inner)

    def _add_text(self, text: str) -> None:
        if text.startswith("data:") and ";base64," in text[:128]:
            self.media += 1
        else:
            plain, non_ascii = rough_tokens(text)
            scale = text.scale if isinstance(text, large_json.Excerpt) else 1
            self.text += plain * scale
            self.non_ascii += non_ascii * scale
