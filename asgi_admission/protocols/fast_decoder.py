"""Quick readers for what nearly every reply is: OpenAI's text, with nothing else in it.

Each type forbids all that the general reader would act on, so either gives the same facts.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from .prompt import UNREADABLE
from .tokens import MAX_COUNT, Usage, deltas_tokens

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]  # a zero is checked against the output


class _Plain(Struct, kw_only=True, gc=False):
    id: str | None = None
    request_id: None = None
    type: None = None
    content: None = None
    error: None = None
    stop_reason: None = None
    response: None = None
    output: None = None
    delta: None = None
    message: None = None
    content_block: None = None
    meta_info: None = None
    code: None = None
    status: None = None
    incomplete_details: None = None
    index: None = None
    text: None = None
    done: None = None
    done_reason: None = None
    thinking: None = None
    prompt_eval_count: None = None
    eval_count: None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    text: None = None
    thinking: None = None
    partial_json: None = None
    tool_calls: None = None
    function_call: None = None
    audio: None = None
    stop_reason: None = None
    id: None = None
    usage: None = None


class _Going(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: None = None
    token_ids: None = None
    message: None = None


class _Chunk(_Plain, gc=False):
    choices: tuple[_Going]
    object: Literal["chat.completion.chunk", "text_completion", None] = None
    usage: None = None


class _Finished(Struct, gc=False):
    finish_reason: Literal["stop", "length", "tool_calls"]


class _Details(Struct, gc=False):
    reasoning_tokens: _Count | None = None
    cached_tokens: _Count | None = None


class _Counts(Struct, gc=False):
    prompt_tokens: _Positive
    completion_tokens: _Positive
    reasoning_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens_details: None = None
    output_tokens_details: None = None
    cache_read_input_tokens: None = None


class _Reply(_Plain, gc=False):
    choices: tuple[_Finished]
    usage: _Counts
    object: Literal["chat.completion", "text_completion", None] = None


_decode_chunks = msgspec.json.Decoder(list[_Chunk]).decode
_decode_reply = msgspec.json.Decoder(_Reply).decode


def usage_of_reply(body: bytes) -> tuple[Usage, str | None] | None:
    """With the reply's id."""
    try:
        reply = _decode_reply(body)
    except UNREADABLE:
        return None
    counts = reply.usage
    reasoning, cached = counts.reasoning_tokens, None
    if (output := counts.completion_tokens_details) and output.reasoning_tokens is not None:
        reasoning = output.reasoning_tokens
    if counts.prompt_tokens_details is not None:
        cached = counts.prompt_tokens_details.cached_tokens
    finish_reason = reply.choices[0].finish_reason
    usage = Usage(counts.prompt_tokens, counts.completion_tokens, reasoning, cached, finish_reason)
    return usage, reply.id


def tokens_of_chunks(events: bytes) -> int | None:
    """Of whole server-sent events, decoded together as one array."""
    if not (events.startswith(b"data: ") and events.endswith(b"}\n\n")):
        return None
    array = b"[%b]" % events[6:-2].replace(b"\n\ndata: ", b",")
    if b"\n" in array or b"\r" in array:
        return None
    try:
        choices = [chunk.choices[0] for chunk in _decode_chunks(array)]
    except UNREADABLE:
        return None
    if len(events) - len(array) != 7 * len(choices) - 1:  # an event held two values, or half of one
        return None
    texts = []
    for choice in choices:
        if (delta := choice.delta) is None:
            texts.append(choice.text)
        else:
            texts.append(delta.content)
            if reasoning := delta.reasoning or delta.reasoning_content:
                texts.append(reasoning)
    return deltas_tokens(list(filter(None, texts)))
