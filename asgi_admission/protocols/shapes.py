"""One type for the events of every API's replies, and how bytes become such events."""

import contextlib
import itertools
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from .prompt import UNREADABLE
from .tokens import finish_reason


class Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    thinking_tokens: int | None = None


class Counts(Details, gc=False):
    """A `usage` in any dialect, or SGLang's `meta_info`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None
    input_token_details: Details | None = None  # Realtime's
    cache_read_input_tokens: int | None = None  # Anthropic's
    cache_creation_input_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's
    num_cached_tokens: int | None = None  # Mistral's
    id: str | None = None
    finish_reason: Any = None

    def reasoning_and_cached(self) -> tuple[int | None, int | None]:
        """A server may fill in one dialect, and leave a zero in another."""
        output = self.completion_tokens_details or self.output_tokens_details or self
        prompt = self.prompt_tokens_details or self.input_tokens_details or self.input_token_details
        reasoning = (output.reasoning_tokens, output.thinking_tokens, self.reasoning_tokens)
        cached = (
            (prompt or self).cached_tokens,
            self.cached_tokens,
            self.cache_read_input_tokens,
            self.prompt_cache_hit_tokens,
            self.num_cached_tokens,
        )
        return _best(reasoning), _best(cached)


def _best(counts: tuple[int | None, ...]) -> int | None:
    return next(filter(None, counts), 0 if 0 in counts else None)


class Timings(Struct, gc=False):
    """llama.cpp's, of one sequence. Its `prompt_n` leaves out what was cached."""

    cache_n: int = -1
    prompt_n: int = -1
    predicted_n: int = -1


class Delta(Struct, gc=False):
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
    usage: Counts | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    finish_reason: Any = None
    token_ids: list[int] | None = None
    message: Delta | None = None
    text: Any = None


class Item(Struct, gc=False):
    """Of a whole reply of Responses or Messages."""

    type: Any = None
    content: Any = None
    arguments: Any = None


class Event(Struct, gc=False):
    id: Any = None
    object: Any = None
    choices: list[Choice] | None = None
    usage: Counts | None = None
    request_id: Any = None  # what vLLM's own `generate` calls it
    type: Any = None
    error: Any = None
    code: Any = None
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
    meta_info: Counts | None = None
    index: Any = None
    text: Raw = Raw()  # all so far in each event, so it is left undecoded
    # Ollama
    done: Any = None
    done_reason: Any = None
    thinking: Any = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    eval_count: int | None = None
    # llama.cpp
    timings: Timings | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    stop_type: Any = None


decode = msgspec.json.Decoder(Event).decode
_decode_batch = msgspec.json.Decoder(list[Event]).decode
# Inside a JSON string these quotes would be escaped, so generated text cannot match.
_COUNT = re.compile(r'"(\w{1,32}_(?:tokens|count|n|evaluated|predicted))"\s*:\s*(\d{1,15})\s*[,}]')
_FIGURE = re.compile(
    rb'_(?:tokens|count|reason|evaluated|predicted)" ?: ?(?:\d{1,15}|(?:\{"type": ?)?"\w{1,40}")'
)
_REASON = re.compile(
    r'"(?:(?:finish_|stop_|done_)?reason|stop_type)"\s*:\s*(?:\{"type": ?)?"(\w{1,40})"'
)
_LAST_EVENT = re.compile(r'"type"\s*:\s*"(response\.(?:completed|incomplete|failed))"')
_ID = re.compile(r'"id"\s*:\s*"([^"\\]+)"')
_EDGE, _LONGEST_FIGURE, _MAX_FIGURES = 32 << 10, 128, 8192
_OPENAI_NAMES = {
    **dict.fromkeys(("prompt_eval_count", "tokens_evaluated"), "prompt_tokens"),
    **dict.fromkeys(("eval_count", "tokens_predicted"), "completion_tokens"),
    **dict.fromkeys(("prompt_eval_cached_count", "cache_n"), "cached_tokens"),
}


def condense(data: bytes | bytearray) -> bytearray:
    """Both ends of a JSON document, and the counts and finish reasons from between them.

    A null byte marks each cut, so that no decoder takes the result for whole.
    """
    if len(data) <= 3 * _EDGE:
        return bytearray(data)
    # No figure holds a comma, so none is cut there.
    start = max(_EDGE, data.find(b",", _EDGE, _EDGE + _LONGEST_FIGURE))
    end = len(data) - _EDGE
    end = max(end, data.find(b",", end, end + _LONGEST_FIGURE))
    figures = [
        data[data.rfind(b'"', found.start() - 40, found.start()) : found.end()]
        for found in itertools.islice(_FIGURE.finditer(data, start, end), _MAX_FIGURES)
        if b'"' in data[found.start() - 40 : found.start()]
    ]
    return bytearray(b",\0").join([data[:start], *figures, data[end:]])


def salvage(document: bytes) -> list[Event]:
    """Of what is no single event: a batch, or a reply too large or not quite JSON (with `NaN`)."""
    opening = document[:64].lstrip()[:1]
    # Of lists, only the engines' batches are ours to read; an `error` in another is an item's.
    is_batch = opening == b"[" and (b'"meta_info"' in document or b'"tokens_evaluated"' in document)
    if is_batch:
        with contextlib.suppress(*UNREADABLE):
            return _decode_batch(document)
    elif opening != b"{":
        return []
    text = condense(document).decode(errors="replace")
    counts: dict[str, int] = {}
    for name, digits in _COUNT.findall(text):
        name = _OPENAI_NAMES.get(name, name)
        # Its output is unread, so a zero cannot be checked against it.
        if int(digits) or name == "cached_tokens":
            counts[name] = int(digits) + (counts.get(name, 0) if is_batch else 0)
    reasons = [reason for reason in _REASON.findall(text) if finish_reason(reason)]
    found, usage = _ID.search(text), msgspec.convert(counts, Counts) if counts else None
    event = Event(id=found and found[1], usage=usage, stop_reason=reasons[-1] if reasons else None)
    if last := _LAST_EVENT.search(text):
        event.status = last[1].split(".")[1]
        event.incomplete_details = {"reason": event.stop_reason}
        return [Event(type=last[1], response=event)]
    return [event]
