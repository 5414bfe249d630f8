"""The events of each API's replies, and what they say of tokens, the finish and failure."""

import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .framing import Document, condense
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
    id: Any = None  # these two in Anthropic's `message_start`
    usage: Any = None


class Choice(msgspec.Struct):
    index: Any = 0
    delta: Delta | None = None
    message: Delta | None = None
    text: Any = None
    token_ids: list[int] | None = None
    finish_reason: Any = None


class Item(msgspec.Struct):
    """Of a whole reply of Responses or Messages."""

    type: Any = None
    content: Any = None
    arguments: Any = None


class Meta(msgspec.Struct):
    """SGLang's `meta_info`."""

    id: str | None = None
    finish_reason: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    reasoning_tokens: Any = None
    cached_tokens: Any = None


class Event(msgspec.Struct):
    id: Any = None
    request_id: Any = None  # what vLLM's own `generate` calls it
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
    content: Any = None
    content_block: Item | None = None
    stop_reason: Any = None
    # SGLang
    meta_info: Meta | None = None
    index: Any = None
    text: msgspec.Raw = msgspec.Raw()  # all so far in each event, so it is left undecoded
    # Ollama
    done: Any = None
    done_reason: Any = None
    thinking: Any = None
    prompt_eval_count: Any = None
    eval_count: Any = None


_decode = msgspec.json.Decoder(Event | list[Event]).decode
# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_COUNT = re.compile(r'"(\w{1,32}_(?:tokens|count))"\s*:\s*(\d{1,15})\s*[,}]')
_REASON = re.compile(r'"(?:(?:finish|stop|done)_)?reason"\s*:\s*(?:\{"type": ?)?"(\w{1,40})"')
_LAST_EVENT = re.compile(r'"type"\s*:\s*"(response\.(?:completed|incomplete|failed))"')
_ID = re.compile(r'"id"\s*:\s*"([^"\\]+)"')
_OLLAMA_COUNTS = {"prompt_eval_count": "prompt_tokens", "eval_count": "completion_tokens"}
_SGLANG_COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cached_tokens")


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
    """The counts of a reply that is too large, or not quite JSON (`NaN` in its logprobs)."""
    opening = data[:64].lstrip()[:1]
    if opening not in (b"{", b"["):
        return []
    text = condense(data).decode(errors="replace")
    counts: dict[str, int] = {}
    for name, digits in _COUNT.findall(text):
        name = _OLLAMA_COUNTS.get(name, name)
        if opening == b"{":
            counts[name] = int(digits)
        elif name in _SGLANG_COUNTS:  # of a batch
            counts[name] = counts.get(name, 0) + int(digits)
    # Its output is unread, so a zero cannot be checked against it.
    usage: dict[str, object] = {name: count for name, count in counts.items() if count}
    if "cached_tokens" in counts:
        usage["prompt_tokens_details"] = {"cached_tokens": counts["cached_tokens"]}
    reasons = [reason for reason in _REASON.findall(text) if finish_reason(reason)]
    found = _ID.search(text)
    event = Event(id=found and found[1], usage=usage, stop_reason=reasons[-1] if reasons else None)
    if last := _LAST_EVENT.search(text):
        event.status = last[1].split(".")[1]
        event.incomplete_details = {"reason": event.stop_reason}
        return [Event(type=last[1], response=event)]
    return [event]


_ERROR_TYPE = re.compile(r"[\w.:-]{1,64}( [A-Z]\w{1,15}){0,3}", re.ASCII)  # a name, no message
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_MAX_SEQUENCES = 10_000
_MAX_ID = 200
_UNKNOWN = Usage()


class ReplyFacts(Struct, eq=False):
    _unfinished_choices: int
    usage: Usage = Usage()
    recognised: bool = False  # it is in the shape of an API that generates tokens
    has_output: bool = False
    ended: bool = False  # its end marker has passed
    failed: bool = False
    error_type: str | None = None
    response_id: str | None = None
    _tokens_since_report: int = 0
    _sequences: dict[object, Usage] = {}
    _input_parts: tuple[int, int, int] = (0, 0, 0)  # Anthropic's: fresh, from the cache, to it

    def reported(self) -> Usage:
        usage = self._sglang_usage().over(self.usage) if self._sequences else self.usage
        if usage.prompt_tokens == 0 and self.has_output:  # a server that does not count
            usage = replace(usage, prompt_tokens=None)
        if self._tokens_since_report:  # a running count that output has overtaken
            return replace(usage, completion_tokens=None, reasoning_tokens=None)
        return usage

    def estimated_output(self) -> int:
        return (self.usage.completion_tokens or 0) + self._tokens_since_report

    def output_so_far(self) -> int:
        counts = (usage.completion_tokens for usage in list(self._sequences.values()))
        return sum(filter(None, counts)) or self.estimated_output()

    def note(self, event: Event, position: int = 0) -> None:
        kind = event.type if isinstance(event.type, str) else ""
        if event.usage or (event.choices is not None and not self.has_output):
            self.note_id(event.id or event.request_id)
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
        elif kind == "message":
            self.note_id(event.id)
            self._count(_blocks_tokens(event.content))
        elif event.meta_info is not None:
            self._note_sglang(event.meta_info, first_count(event.index, position), len(event.text))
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

    def note_id(self, response_id: object) -> None:
        if self.response_id is None and response_id and isinstance(response_id, str):
            self.response_id = response_id[:_MAX_ID]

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
        self.note_id(response.id)
        items = response.output if isinstance(response.output, list) else ()
        if not self.has_output:
            for item in items:
                if isinstance(item, Item):
                    self._count(_blocks_tokens(item.content) + _text_tokens(item.arguments))
        self._note_usage(response.usage)
        if reason := _field(response.incomplete_details, "reason"):
            self._finish(reason)
        elif response.status == "completed":
            calls = any(getattr(item, "type", None) == "function_call" for item in items)
            self._finish("tool_calls" if calls else "stop")
        elif response.status == "cancelled":
            self._finish("abort")
        if response.error or response.status == "failed":
            self.fail(response.error)

    def _note_messages_event(self, kind: str, event: Event) -> None:
        self.recognised = True
        if kind == "message_start" and isinstance(event.message, Delta):
            self.note_id(event.message.id)
            self._note_usage(event.message.usage)
            # Its count is a placeholder until `message_delta`.
            self.usage = replace(self.usage, completion_tokens=None)
        elif event.content_block is not None and event.content_block.type == "tool_use":
            self._count(1)
        elif isinstance(event.delta, Delta):
            self._count(_output_tokens(event.delta))
            self._finish(event.delta.stop_reason)

    def _note_sglang(self, meta: Meta, index: int | None, text_bytes: int) -> None:
        self.recognised = True
        self.note_id(meta.id)
        output = first_count(meta.completion_tokens)
        before = self._sequences.get(index, _UNKNOWN)
        if output:
            self.has_output, self._tokens_since_report = True, 0
        elif text_bytes > len('""') and text_bytes != len("null"):  # output that it did not count
            output = None
            self._count(max(0, -(-text_bytes // 4) - self._tokens_since_report))
        elif before.completion_tokens:
            output = before.completion_tokens
        if index in self._sequences or len(self._sequences) < _MAX_SEQUENCES:
            self._sequences[index] = Usage(
                _later(before.prompt_tokens, first_count(meta.prompt_tokens)),
                output,
                _later(before.reasoning_tokens, first_count(meta.reasoning_tokens)),
                _later(before.cached_tokens, first_count(meta.cached_tokens)),
            )
        self._finish(_field(meta.finish_reason, "type"))
        if (first_count(_field(meta.finish_reason, "status_code")) or 0) >= 400:
            self.fail(meta.finish_reason)

    def _sglang_usage(self) -> Usage:
        each = self._sequences.values()
        return Usage(
            total([usage.prompt_tokens for usage in each]),
            total([usage.completion_tokens for usage in each]),
            total([usage.reasoning_tokens for usage in each]),
            total([usage.cached_tokens for usage in each]),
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
            prompt, output = (prompt, 0) if prompt else (None, None)  # embeddings; 0 is no count
        cache_read = first_count(usage.get("cache_read_input_tokens"))
        if usage.get("prompt_tokens") is None:
            cache_written = first_count(usage.get("cache_creation_input_tokens"))
            prompt = self._whole_input(prompt, cache_read, cache_written)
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

    def _whole_input(self, fresh: int | None, read: int | None, written: int | None) -> int | None:
        """Anthropic counts the cache apart from the rest, and may repeat only some of the three."""
        known_fresh, known_read, known_written = self._input_parts
        is_unknown = fresh is None and self.usage.prompt_tokens is None
        if fresh is None or not (fresh or read or written):
            fresh = known_fresh
        self._input_parts = fresh, read or known_read, written or known_written
        return None if is_unknown else sum(self._input_parts)

    def _report(self, usage: Usage) -> None:
        known, output = self.usage, usage.completion_tokens
        # A count that stands still beside new output, at zero or elsewhere, is a placeholder.
        if self._tokens_since_report and (output or 0) <= (known.completion_tokens or 0):
            output = None
        if output is not None:
            self._tokens_since_report = 0
        self.usage = Usage(
            _later(known.prompt_tokens, usage.prompt_tokens),
            _later(known.completion_tokens, output),
            _later(known.reasoning_tokens, usage.reasoning_tokens),
            _later(known.cached_tokens, usage.cached_tokens),
            known.finish_reason,
        )

    def _count(self, tokens: int) -> None:
        if tokens:
            self.recognised, self.has_output, self.ended = True, True, False
            self._tokens_since_report += tokens

    def _finish(self, reported: object) -> None:
        if reported == "error":
            self.fail()
        # Of several choices, one that did not simply stop is the one worth knowing about.
        elif reported and self.usage.finish_reason in (None, "stop"):
            reason = finish_reason(reported) or self.usage.finish_reason
            self.usage = replace(self.usage, finish_reason=reason)


def _later(known: int | None, reported: int | None) -> int | None:
    """Neither a null nor a zero takes back a count."""
    return reported if known is None else reported or known


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _text_tokens(text: object) -> int:
    return delta_tokens(text) if text and isinstance(text, str) else 0


def _blocks_tokens(content: object) -> int:
    """Of text, or of a list of blocks."""
    if not isinstance(content, list):
        return _text_tokens(content)
    return sum(
        _text_tokens(block.get("text") or block.get("thinking")) or block.get("type") == "tool_use"
        for block in content
        if isinstance(block, dict)
    )


def _output_tokens(delta: Delta) -> int:
    tokens = _blocks_tokens(delta.content or delta.text or delta.partial_json or delta.refusal)
    tokens += _text_tokens(delta.reasoning or delta.reasoning_content or delta.thinking)
    if isinstance(delta.tool_calls, list):
        for call in delta.tool_calls:
            tokens += _text_tokens(_field(_field(call, "function"), "arguments")) or 1
    return tokens or bool(delta.function_call or delta.audio)
