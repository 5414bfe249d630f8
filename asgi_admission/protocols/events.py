"""The events of each API's replies, and what they say of tokens, the finish and failure."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .framing import Document
from .prompt import UNREADABLE
from .tokens import Usage, delta_tokens, finish_reason, first_count, total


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


_ERROR_TYPE = re.compile(r"[\w.:-]{1,64}( [A-Z]\w{1,15}){0,3}", re.ASCII)  # a name, no message
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_MAX_SEQUENCES = 10_000


class ReplyFacts(Struct, eq=False):
    _unfinished_choices: int
    usage: Usage = Usage()
    recognised: bool = False  # it is in the shape of an API that generates tokens
    has_output: bool = False
    ended: bool = False  # its end marker has passed
    failed: bool = False
    error_type: str | None = None
    _tokens_since_report: int = 0
    _sequences: dict[object, Meta] = {}

    def reported(self) -> Usage:
        usage = self._sglang_usage().over(self.usage) if self._sequences else self.usage
        if self._tokens_since_report:  # a running count that output has overtaken
            return replace(usage, completion_tokens=None, reasoning_tokens=None)
        return usage

    def estimated_output(self) -> int:
        return (self.usage.completion_tokens or 0) + self._tokens_since_report

    def output_so_far(self) -> int:
        counts = (first_count(meta.completion_tokens) for meta in list(self._sequences.values()))
        return sum(filter(None, counts)) or self.estimated_output()

    def note(self, event: Event, position: int = 0) -> None:
        kind = event.type if isinstance(event.type, str) else ""
        if event.choices is not None:
            for choice in event.choices:
                self._note_choice(choice)
            # `transformers serve` has no [DONE]: its last event is the one with both.
            if event.choices and event.usage and self._unfinished_choices <= 0:
                self.ended |= event.choices[-1].finish_reason in ("stop", "length")
        elif kind.startswith("response."):
            self._note_responses_event(kind, event)
        elif event.object == "response":
            self._note_response(event)
        elif kind.startswith(("message_", "content_block_")):
            self._note_messages_event(kind, event)
        elif event.meta_info is not None:
            self._note_sglang(event.meta_info, first_count(event.index, position))
        elif isinstance(event.done, bool) and (event.message or event.response is not None):
            self._note_ollama(event)
        self._note_usage(event.usage)
        self._finish(event.stop_reason)
        self.ended |= kind in _LAST_EVENTS
        if event.error:
            self.fail(event.error)
        elif "error" in (kind, event.object):
            self.fail({"type": None if kind == "error" else kind, "code": event.code})

    def note_text(self, tokens: int) -> None:
        self.recognised = True
        self._count(tokens)

    def fail(self, error: object = None) -> None:
        self.failed = True
        if isinstance(error, dict) and self.error_type is None:  # a bare string is a message
            names = (error.get("type"), error.get("code"))
            sane = (n for n in names if isinstance(n, str) and _ERROR_TYPE.fullmatch(n))
            self.error_type = next(sane, None)

    def _note_choice(self, choice: Choice) -> None:
        output = choice.delta or choice.message
        self.recognised |= output is not None or choice.text is not None
        if choice.token_ids:
            self._count(len(choice.token_ids))
        else:
            self._count(_output_tokens(output) if output else _text_tokens(choice.text))
        if choice.finish_reason:
            self._unfinished_choices -= 1
            self._finish(choice.finish_reason)

    def _note_responses_event(self, kind: str, event: Event) -> None:
        self.recognised = True
        if kind.endswith(".delta") and event.delta:
            self._count(1 if kind.endswith("audio.delta") else _text_tokens(event.delta))
        elif isinstance(event.response, Event):
            self._note_response(event.response)

    def _note_response(self, response: Event) -> None:
        self._note_usage(response.usage)
        if reason := _field(response.incomplete_details, "reason"):
            self._finish(reason)
        elif response.status == "completed":
            items = response.output if isinstance(response.output, list) else ()
            calls = any(getattr(item, "type", None) == "function_call" for item in items)
            self._finish("tool_calls" if calls else "stop")
        elif response.status == "cancelled":
            self._finish("abort")
        if response.error or response.status == "failed":
            self.fail(response.error)

    def _note_messages_event(self, kind: str, event: Event) -> None:
        self.recognised = True
        if kind == "message_start" and isinstance(event.message, Delta):
            self._note_usage(event.message.usage)
            # Its count is a placeholder until `message_delta`.
            self.usage = replace(self.usage, completion_tokens=None)
        elif event.content_block is not None and event.content_block.type == "tool_use":
            self._count(1)
        elif isinstance(event.delta, Delta):
            self._count(_output_tokens(event.delta))
            self._finish(event.delta.stop_reason)

    def _note_sglang(self, meta: Meta, index: int | None) -> None:
        self.recognised = True
        self.has_output |= bool(meta.completion_tokens)
        if index in self._sequences or len(self._sequences) < _MAX_SEQUENCES:
            self._sequences[index] = meta
        self._finish(_field(meta.finish_reason, "type"))
        if (first_count(_field(meta.finish_reason, "status_code")) or 0) >= 400:
            self.fail(meta.finish_reason)

    def _sglang_usage(self) -> Usage:
        metas = self._sequences.values()
        return Usage(
            total([first_count(meta.prompt_tokens) for meta in metas]),
            total([first_count(meta.completion_tokens) for meta in metas]),
            total([first_count(meta.reasoning_tokens) for meta in metas]),
            total([first_count(meta.cached_tokens) for meta in metas]),
        )

    def _note_ollama(self, event: Event) -> None:
        self.recognised = True
        if isinstance(event.message, Delta):
            self._count(_output_tokens(event.message))
        else:
            self._count(_text_tokens(event.response) + _text_tokens(event.thinking))
        self._report(Usage(first_count(event.prompt_eval_count), first_count(event.eval_count)))
        self._finish(event.done_reason)
        self.ended |= event.done

    def _note_usage(self, usage: object) -> None:
        if not isinstance(usage, dict):
            return
        prompt = first_count(usage.get("prompt_tokens"), usage.get("input_tokens"))
        output = first_count(usage.get("completion_tokens"), usage.get("output_tokens"))
        if output is None and prompt is not None and usage.get("total_tokens") == prompt:
            output = 0  # embeddings
        cache_read = first_count(usage.get("cache_read_input_tokens"))
        if prompt is not None and "prompt_tokens" not in usage:
            # Anthropic counts what the cache read or wrote apart from the rest of the input.
            cache_written = first_count(usage.get("cache_creation_input_tokens"))
            prompt += (cache_read or 0) + (cache_written or 0)
        reasoning = first_count(
            _field(usage.get("completion_tokens_details"), "reasoning_tokens"),
            _field(usage.get("output_tokens_details"), "reasoning_tokens"),
            usage.get("reasoning_tokens"),
        )
        cached = first_count(
            _field(usage.get("prompt_tokens_details"), "cached_tokens"),
            _field(usage.get("input_tokens_details"), "cached_tokens"),
            cache_read,
        )
        self._report(Usage(prompt, output, reasoning, cached))

    def _report(self, usage: Usage) -> None:
        self.usage = usage.over(self.usage)
        if usage.completion_tokens is not None:
            self._tokens_since_report = 0

    def _count(self, tokens: int) -> None:
        if tokens:
            self.has_output, self.ended = True, False
            self._tokens_since_report += tokens

    def _finish(self, reported: object) -> None:
        if reported == "error":
            self.fail()
        # Of several choices, one that did not simply stop is the one worth knowing about.
        elif reported and self.usage.finish_reason in (None, "stop"):
            self.usage = Usage(finish_reason=finish_reason(reported)).over(self.usage)


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _text_tokens(text: object) -> int:
    return delta_tokens(text) if text and isinstance(text, str) else 0


def _output_tokens(delta: Delta) -> int:
    tokens = _text_tokens(delta.content or delta.text or delta.partial_json or delta.refusal)
    tokens += _text_tokens(delta.reasoning or delta.reasoning_content or delta.thinking)
    if isinstance(delta.tool_calls, list):
        for call in delta.tool_calls:
            tokens += _text_tokens(_field(_field(call, "function"), "arguments")) or 1
    return tokens or bool(delta.function_call or delta.audio)
