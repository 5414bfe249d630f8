"""The fields that matter in each API's replies, in one type. Decoding skips all others."""

import json
import re
from typing import Any

import msgspec

from .framing import Document
from .prompt import UNREADABLE


class Delta(msgspec.Struct):
    """A piece of output: OpenAI's and Anthropic's `delta`, Ollama's `message`."""

    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    text: Any = None
    thinking: Any = None
    partial_json: Any = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None
    stop_reason: Any = None
    usage: Any = None  # in Anthropic's `message_start`


class Choice(msgspec.Struct):
    index: Any = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: Any = None
    token_ids: list[int] | None = None
    finish_reason: Any = None


class Item(msgspec.Struct):
    type: Any = None


class Meta(msgspec.Struct):
    """SGLang's `meta_info`."""

    id: str | None = None
    finish_reason: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    reasoning_tokens: Any = None
    cached_tokens: Any = None


class Event(msgspec.Struct):
    type: Any = None
    object: Any = None
    error: Any = None
    code: Any = None
    usage: Any = None
    choices: list[Choice] | None = None
    # Responses, whose stream wraps the reply in `response`; for Ollama that is the text.
    response: "Event | str | None" = None
    status: Any = None
    incomplete_details: Any = None
    output: list[Item | str] | str | None = None
    delta: Delta | str | None = None
    # Messages
    message: Delta | str | None = None
    content_block: Item | None = None
    stop_reason: Any = None
    # SGLang
    meta_info: Meta | None = None
    index: Any = None
    # Ollama
    done: Any = None
    done_reason: Any = None
    thinking: Any = None
    prompt_eval_count: Any = None
    eval_count: Any = None


_decode = msgspec.json.Decoder(Event | list[Event]).decode
_decode_prefix = json.JSONDecoder().raw_decode
# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_COUNTS = re.compile(r'"(usage|meta_info|incomplete_details)"\s*:\s*(?=\{)')
_REASON = re.compile(r'"(?:finish|stop|done)_reason"\s*:\s*"(\w{1,40})"')
_LAST_EVENT = re.compile(r'"type"\s*:\s*"(response\.(?:completed|incomplete|failed))"')
_SALVAGED_BYTES = 32 << 10


def decode(document: Document) -> list[Event]:
    if document.whole:
        try:
            decoded: Event | list[Event] = _decode(document.data)
        except UNREADABLE:
            pass
        else:
            return decoded if isinstance(decoded, list) else [decoded]
    return _salvage(document.data)


def _salvage(data: bytes) -> list[Event]:
    """The counts of an object that is too large, or not quite JSON (`NaN` in its logprobs)."""
    if not data[:64].lstrip().startswith(b"{"):
        return []
    if len(data) > 2 * _SALVAGED_BYTES:
        data = data[:_SALVAGED_BYTES] + data[-_SALVAGED_BYTES:]
    text = data.decode(errors="replace")
    fields: dict[str, Any] = {}
    try:
        for name, start in {found[1]: found.end() for found in _COUNTS.finditer(text)}.items():
            fields[name] = _decode_prefix(text, start)[0]
        if reasons := _REASON.findall(text):
            fields["stop_reason"] = reasons[-1]
        if last := _LAST_EVENT.search(text):
            fields = {"type": last[1], "response": {**fields, "status": last[1].split(".")[1]}}
        return [msgspec.convert(fields, Event)]
    except UNREADABLE:
        return []
