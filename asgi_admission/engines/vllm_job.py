"""One request inside vLLM.

Everything comes from the output processor's state for each sequence. That exists on every API
server, with or without statistics, and has an id that no client can choose.
"""

import asyncio
import inspect
import re
from typing import Any

from starlette.types import Scope

from ..protocols.tokens import Usage, first_count, total
from .hooks import now, require
from .job import Job

_BEAM = re.compile(r"-beam-\d+(-\w+)?$")


class VLLMJob(Job):
    def __init__(self, client: Any, scope: Scope) -> None:
        self._client = client
        self._scope_state = scope.setdefault("state", {})
        self._sequences: list[Any] = []
        self._prompts: list[Any] = []  # the first sequence of each
        self._tokens_of_past_steps = 0
        self._has_new_sequences = self._was_aborted = False

    def add(self, sequence: Any) -> None:
        require(sequence, "request_id", "parent_req", "request_index", "prompt_len")
        require(sequence, "detokenizer", "is_prefilling", "num_cached_tokens")
        # Beam search submits each beam again for each token, with the whole prompt.
        if _BEAM.search(sequence.request_id) and not all(s.is_prefilling for s in self._prompts):
            self._forget_past_steps()
        elif sequence.parent_req is None or sequence.request_index == 0:  # choices share theirs
            self._prompts.append(sequence)
        self._sequences.append(sequence)
        self._has_new_sequences = True
        self.submitted = self.submitted or now()

    def _forget_past_steps(self) -> None:
        """Each holds a copy of the prompt."""
        live = self.live()
        self._tokens_of_past_steps += sum(
            _output_tokens(s) for s in self._sequences if s not in live
        )
        self._sequences = live

    def live(self) -> list[Any]:
        states = self._client.output_processor.request_states
        return [s for s in self._sequences if states.get(s.request_id) is s]

    def is_waiting(self) -> bool:
        # Pooling has no detokenizer, and no first token to show that it has started.
        first = self._prompts[0]
        return first.is_prefilling and first.detokenizer is not None and bool(self.live())

    def counts(self) -> Usage:
        if not self._prompts:
            return Usage()
        counted = Usage(
            prompt_tokens=total([first_count(s.prompt_len) for s in self._prompts]),
            completion_tokens=sum(map(_output_tokens, self._sequences), self._tokens_of_past_steps),
            # A prompt's count comes with its first output.
            cached_tokens=total(
                [s.num_cached_tokens for s in self._prompts if not s.is_prefilling]
            ),
        )
        final = getattr(self._scope_state.get("request_metadata"), "final_usage_info", None)
        if final is None or self._was_aborted:  # after an abort, its own tally may stop short
            return counted
        stated = Usage(first_count(final.prompt_tokens), first_count(final.completion_tokens))
        return stated.over(counted)

    async def abort(self) -> None:
        if not self._has_new_sequences or self._client.errored:
            return
        self._has_new_sequences, self._was_aborted = False, True
        try:
            await self._abort_and_confirm()
        except Exception:
            if not self._client.errored:  # one that has shut down meanwhile runs nothing
                raise

    async def _abort_and_confirm(self) -> None:
        live, abort = self.live(), self._client.abort
        if live and "internal" in inspect.signature(abort).parameters:
            await abort(list({(s.parent_req or s).request_id for s in live}), internal=True)
        elif live:  # 0.13 has only ids that clients choose, and a parent's may be another's too
            await abort([s.request_id for s in live])
        # An abort has no reply. The engine takes messages in order, between steps, so the reply
        # to any question shows that the abort has been carried out.
        reply = asyncio.ensure_future(self._client.is_sleeping())
        try:
            while not self._client.errored:  # an engine that is shutting down never replies
                if (await asyncio.wait([reply], timeout=0.1))[0]:
                    reply.result()
                    return
        finally:
            reply.cancel()


def _output_tokens(sequence: Any) -> int:
    if (detokenizer := sequence.detokenizer) is None:
        return 0
    count = getattr(detokenizer, "num_output_tokens", None)  # 0.15 has only the list
    return int(count()) if count else len(detokenizer.output_token_ids)
