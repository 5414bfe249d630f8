"""What the events of a reply say of its tokens, its finish and its failure."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from .prompt import UNREADABLE
from .shapes import Choice, Counts, Delta, Event, Item, Timings, decode, salvage
from .tokens import MAX_COUNT, MAX_ID, Usage, delta_tokens, finish_reason, first_count, total

_ERROR_TYPE = re.compile(r"[\w.:-]{1,64}( [A-Z]\w{1,15}){0,3}", re.ASCII)  # a name, no message
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_MAX_SEQUENCES = 10_000
_NO_TIMINGS = Timings()
_A_TOKEN = "x"


class ReplyFacts(Struct, eq=False):
    _unfinished_choices: int
    usage: Usage = field(default_factory=Usage)
    recognised: bool = False  # it is in the shape of an API that generates tokens
    has_output: bool = False
    ended: bool = False  # its end marker has passed
    failed: bool = False
    error_type: str | None = None
    response_id: str | None = None
    _tokens_since_report: int = 0
    _uncounted: list[str] = []  # output since then too, which is cheaper to count together
    _sequences: dict[object, Usage] = {}  # where each reports its own counts
    _input_parts: tuple[int, int, int] = (0, 0, 0)  # Anthropic's: fresh, from the cache, to it

    def reported(self) -> Usage:
        usage = self._sum_of_sequences().over(self.usage) if self._sequences else self.usage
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

    def read(self, documents: Iterable[bytes]) -> None:
        for document in documents:
            try:
                event = decode(document)
            except UNREADABLE:
                self.ended |= document[:64].strip() == b"[DONE]"
                for position, event in enumerate(salvage(document)):
                    self._note(event, position)
            else:
                self._note(event)
        self._count_texts()

    def _count_texts(self) -> None:
        if self._uncounted:
            self._tokens_since_report += delta_tokens(self._uncounted)
            self._uncounted.clear()

    def _note(self, event: Event, position: int = 0) -> None:
        if event.choices is None:
            self._note_other_api(event, position)
        else:
            if self.response_id is None and (event.usage or not self.has_output):
                self._note_id(event.id or event.request_id)
            for choice in event.choices:
                if choice.token_ids:
                    self._count(len(choice.token_ids))
                elif delta := choice.delta or choice.message:
                    self._note_delta(delta)
                elif choice.text is not None:
                    self._note_text(choice.text)
                if choice.finish_reason:
                    self._unfinished_choices -= 1
                    self._finish(choice.finish_reason)
            if event.usage or event.timings:
                self._note_counts_of_choices(event, event.choices)
        if event.error:
            self._fail(event.error)

    def _note_counts_of_choices(self, event: Event, choices: list[Choice]) -> None:
        reason = choices[-1].finish_reason if choices else None
        if (timings := event.timings) is None or timings.cache_n < 0:
            self._note_usage(event.usage)
            # `transformers serve` has no [DONE]: its last event is the one with both.
            if self._unfinished_choices <= 0 and reason in ("stop", "length"):
                self.ended = True
        # llama.cpp counts a choice as it ends. Of several in one reply, it counts only the first.
        elif not choices or (reason and len(choices) == 1):
            prompt, cached = timings.cache_n + timings.prompt_n, timings.cache_n
            if self._sequences and event.object == "chat.completion.chunk":
                prompt = cached = 0  # the choices of a chat share one prompt
            usage = Usage(prompt, timings.predicted_n, cached_tokens=cached)
            self._note_sequence(self._unfinished_choices, usage)

    def _note_other_api(self, event: Event, position: int) -> None:
        kind = event.type if isinstance(event.type, str) else ""
        if event.usage:
            self._note_id(event.id or event.request_id)
        if kind.startswith("response."):
            self._note_responses_event(kind, event)
        elif event.object == "response":
            self._note_response(event)
        elif kind.startswith(("message_", "content_block_")):
            self._note_messages_event(kind, event)
        elif kind == "message":
            self._note_id(event.id)
            self._note_text(event.content)
        elif event.meta_info is not None:
            self._note_sglang(event.meta_info, first_count(event.index, position), len(event.text))
        elif event.tokens_evaluated is not None:
            self._note_llama_cpp(event, first_count(event.index, position))
        elif isinstance(event.done, bool) and (event.message or event.response is not None):
            self._note_ollama(event)
        elif event.prompt_eval_count:  # Ollama's embeddings
            self._report(event.prompt_eval_count, event.eval_count or 0)
        self._note_usage(event.usage)
        self._finish(event.stop_reason)
        self.ended |= kind in _LAST_EVENTS
        if "error" in (kind, event.object) and not event.error:
            self._fail({"type": None if kind == "error" else kind, "code": event.code})

    def _note_id(self, response_id: object) -> None:
        if self.response_id is None and response_id and isinstance(response_id, str):
            self.response_id = response_id[:MAX_ID]

    def _fail(self, error: object = None) -> None:
        self.failed = True
        if isinstance(error, dict) and self.error_type is None:  # a bare string is a message
            names = (error.get("type"), error.get("code"))
            sane = (n for n in names if isinstance(n, str) and _ERROR_TYPE.fullmatch(n))
            self.error_type = next(sane, None)

    def _note_responses_event(self, kind: str, event: Event) -> None:
        self.recognised = True
        if kind.endswith("audio.delta"):
            self._count(bool(event.delta))
        elif kind.endswith(".delta"):
            self._note_text(event.delta)
        elif isinstance(event.response, Event):
            self._note_response(event.response)

    def _note_response(self, response: Event) -> None:
        self._note_id(response.id)
        items = response.output if isinstance(response.output, list) else ()
        for item in () if self.has_output else items:
            if isinstance(item, Item):
                self._note_text(item.content or item.arguments)
        self._note_usage(response.usage)
        if reason := _field(response.incomplete_details, "reason"):
            self._finish(reason)
        elif response.status == "completed":
            calls = any(getattr(item, "type", None) == "function_call" for item in items)
            self._finish("tool_calls" if calls else "stop")
        elif response.status == "cancelled":
            self._finish("abort")
        if response.error or response.status == "failed":
            self._fail(response.error)

    def _note_messages_event(self, kind: str, event: Event) -> None:
        self.recognised = True
        if kind == "message_start" and isinstance(event.message, Delta):
            self._note_id(event.message.id)
            self._note_usage(event.message.usage)
            self.usage.completion_tokens = None  # a placeholder until `message_delta`
        elif event.content_block is not None and event.content_block.type == "tool_use":
            self._count(1)
        elif isinstance(event.delta, Delta):
            self._note_delta(event.delta)
            self._finish(event.delta.stop_reason)

    def _note_sglang(self, meta: Counts, index: int | None, text_bytes: int) -> None:
        self._note_id(meta.id)
        output = meta.completion_tokens
        if not output and text_bytes > len('""') and text_bytes != len("null"):
            output = None  # there is some that it did not count
            self._count_texts()
            self._count(max(0, -(-text_bytes // 4) - self._tokens_since_report))
        usage = Usage(meta.prompt_tokens, output, meta.reasoning_tokens, meta.cached_tokens)
        self._note_sequence(index, usage)
        self._finish(_field(meta.finish_reason, "type"))
        if (first_count(_field(meta.finish_reason, "status_code")) or 0) >= 400:
            self._fail(meta.finish_reason)

    def _note_llama_cpp(self, event: Event, index: int | None) -> None:
        cached = (event.timings or _NO_TIMINGS).cache_n
        self._note_sequence(
            index, Usage(event.tokens_evaluated, event.tokens_predicted, None, cached)
        )
        if event.stop_type:
            self._finish(event.stop_type)
            self._unfinished_choices -= 1
            self.ended = self._unfinished_choices <= 0

    def _note_sequence(self, index: int | None, usage: Usage) -> None:
        self.recognised = True
        if index in self._sequences or len(self._sequences) < _MAX_SEQUENCES:
            known = self._sequences.setdefault(index, Usage())
            known.prompt_tokens = _later(known.prompt_tokens, usage.prompt_tokens)
            known.completion_tokens = _later(known.completion_tokens, usage.completion_tokens)
            known.reasoning_tokens = _later(known.reasoning_tokens, usage.reasoning_tokens)
            known.cached_tokens = _later(known.cached_tokens, usage.cached_tokens)
        if first_count(usage.completion_tokens):
            self.has_output, self._tokens_since_report = True, 0
            self._uncounted.clear()

    def _sum_of_sequences(self) -> Usage:
        each = self._sequences.values()
        return Usage(
            total([usage.prompt_tokens for usage in each]),
            total([usage.completion_tokens for usage in each]),
            total([usage.reasoning_tokens for usage in each]),
            total([usage.cached_tokens for usage in each]),
        )

    def _note_ollama(self, event: Event) -> None:
        if isinstance(event.message, Delta):
            self._note_delta(event.message)
        else:
            self._note_text(event.response or event.thinking)
        if event.done:
            self._report(
                event.prompt_eval_count, event.eval_count, cached=event.prompt_eval_cached_count
            )
            self._finish(event.done_reason)
            self.ended = True

    def _note_usage(self, usage: Counts | None) -> None:
        if usage is None:
            return
        prompt, output = usage.prompt_tokens, usage.completion_tokens
        if prompt is None:
            prompt = self._whole_input(usage)
        if output is None:
            output = usage.output_tokens
        if output is None and prompt is not None and usage.total_tokens == prompt:
            prompt, output = (prompt, 0) if prompt else (None, None)  # embeddings; 0 is no count
        self._report(prompt, output, *usage.reasoning_and_cached())

    def _whole_input(self, usage: Counts) -> int | None:
        """Anthropic counts the cache apart from the rest, and may repeat only some of the three."""
        fresh, read = first_count(usage.input_tokens), first_count(usage.cache_read_input_tokens)
        written = first_count(usage.cache_creation_input_tokens)
        known_fresh, known_read, known_written = self._input_parts
        is_unknown = fresh is None and self.usage.prompt_tokens is None
        if fresh is None or not (fresh or read or written):
            fresh = known_fresh
        self._input_parts = fresh, read or known_read, written or known_written
        return None if is_unknown else sum(self._input_parts)

    def _report(
        self,
        prompt: int | None,
        output: int | None,
        reasoning: int | None = None,
        cached: int | None = None,
    ) -> None:
        known = self.usage
        # A count that stands still beside new output, at zero or elsewhere, is a placeholder.
        has_grown = output is not None and (known.completion_tokens or 0) < output <= MAX_COUNT
        if has_grown or not (self._tokens_since_report or self._uncounted):
            known.completion_tokens = _later(known.completion_tokens, output)
            self._tokens_since_report = 0
            self._uncounted.clear()
        known.prompt_tokens = _later(known.prompt_tokens, prompt)
        if reasoning is not None or cached is not None:
            known.reasoning_tokens = _later(known.reasoning_tokens, reasoning)
            known.cached_tokens = _later(known.cached_tokens, cached)

    def _note_delta(self, delta: Delta) -> None:
        text = delta.content or delta.text or delta.partial_json or delta.refusal
        if type(text) is str and text and self.has_output and not self.ended:
            self._uncounted.append(text)  # as most chunks do, so it is spared a call
        else:
            self._note_text(text)
        if thought := delta.reasoning or delta.reasoning_content or delta.thinking:
            self._note_text(thought)
        if delta.tool_calls and isinstance(delta.tool_calls, list):
            for call in delta.tool_calls:
                arguments = _field(_field(call, "function"), "arguments")
                self._note_text(arguments if arguments and isinstance(arguments, str) else _A_TOKEN)
        elif not text and (delta.function_call or delta.audio):
            self._count(1)

    def _note_text(self, content: object) -> None:
        """Or a list of blocks."""
        self.recognised = True
        if type(content) is str and content:
            self._uncounted.append(content)
            self.has_output, self.ended = True, False
        elif isinstance(content, list):
            for block in content:
                text = _field(block, "text") or _field(block, "thinking")
                if isinstance(text, str):
                    self._note_text(text)
                elif _field(block, "type") == "tool_use":
                    self._count(1)

    def _count(self, tokens: int) -> None:
        if tokens:
            self.recognised, self.has_output, self.ended = True, True, False
            self._tokens_since_report += tokens

    def _finish(self, reported: object) -> None:
        if reported == "error":
            self._fail()
        # Of several choices, one that did not simply stop is the one worth knowing about.
        elif reported and self.usage.finish_reason in (None, "stop"):
            self.usage.finish_reason = finish_reason(reported) or self.usage.finish_reason


def _later(known: int | None, reported: int | None) -> int | None:
    """Neither a null, nor a zero, nor nonsense takes back a count."""
    if reported is None or not 0 <= reported <= MAX_COUNT:
        return known
    return reported or known or 0


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
