"""One request inside SGLang's tokenizer manager.

SGLang aborts by prefix, and clients may choose their `rid`: leaving `req-1` would end `req-10`.
So a chosen id gets a unique mark inside the engine, and loses it again on the way out.
"""

import asyncio
import hashlib
import re
import uuid
from collections.abc import Callable
from typing import Any

from ..protocols.tokens import Usage, first_count, total
from .hooks import Faults, now, require
from .job import Job, current_job

_MARK = "~adm"
_MARKED = re.compile(_MARK + "[0-9a-f]{16}")
_COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cached_tokens")
_POLL_SECONDS = 0.01


def hook_manager(manager: Any, faults: Faults) -> None:
    require(manager, "last_receive_tstamp", "rid_to_state")
    generate, init_state, abort = (
        manager.generate_request,
        manager._init_req_state,
        manager.abort_request,
    )

    def noting_generate(obj: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(job := current_job.get(), SGLangJob):
            with faults.guarded("jobs"):
                job.prepare(obj)
        return generate(obj, *args, **kwargs)

    def noting_init_state(obj: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_state(obj, *args, **kwargs)
        if isinstance(job := current_job.get(), SGLangJob):
            with faults.guarded("jobs"):
                job.add(obj)
        return result

    def abort_by_either_id(rid: str = "", *args: Any, **kwargs: Any) -> Any:
        # For `/abort_request` and a response's `/cancel`, which know only the id that was chosen.
        if rid and rid not in manager.rid_to_state:
            inner_ids = [inner for inner in manager.rid_to_state if _as_chosen(inner) == rid]
            for inner in inner_ids:
                abort(inner, *args, **kwargs)
            if inner_ids:
                return None
        return abort(rid, *args, **kwargs)

    manager.generate_request = noting_generate
    manager._init_req_state = noting_init_state
    manager.abort_request = abort_by_either_id


def _as_chosen(rid: str) -> str:
    return _MARKED.sub("", rid) if _MARK in rid else rid


def _renamed(rid: object, rename: Callable[[str], str]) -> object:
    if isinstance(rid, list):
        return [_renamed(one, rename) for one in rid]
    return rename(rid) if isinstance(rid, str) else rid


class _Sequence(asyncio.Event):
    """Stands in for a state's event, which is set for each output, read or not."""

    def __init__(self, rid: str, state: Any, *, counts_prompt: bool, counts_output: bool) -> None:
        super().__init__()
        require(state, "event", "out_list", "finished", "dispatched")
        self.rid, self.state = rid, state
        self.counts_prompt, self.counts_output = counts_prompt, counts_output
        self.meta: dict[str, Any] = {}
        state.event = self

    def set(self) -> None:
        for output in self.state.out_list[-1:] if _MARK not in self.rid else self.state.out_list:
            if isinstance(output, dict):
                # Of several beams, the first has the counts of all.
                self._note((output.get("beam_results") or [output])[0].get("meta_info") or {})
        super().set()

    def _note(self, meta: dict[str, Any]) -> None:
        if meta.get("id") == self.rid:
            meta["id"] = _as_chosen(self.rid)
        self.meta.update({name: meta[name] for name in _COUNTS if name in meta})


class SGLangJob(Job):
    # Left alone, the app notices a disconnect only after seconds.
    cancels_at_once = True

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._sequences: list[_Sequence] = []
        self._requests: list[Any] = []
        self._primers_to_come = 0

    def prepare(self, request: Any) -> None:
        self._requests.append(request)
        session = getattr(request, "session_params", None)
        if isinstance(session, dict) and session.get("id"):
            # Its turns name one another by their ids, so they all get the same mark.
            mark = _MARK + hashlib.sha256(ascii(session["id"]).encode()).hexdigest()[:16]
            request.rid = _renamed(request.rid or uuid.uuid4().hex, lambda rid: mark + rid)
            if session.get("rid"):
                request.session_params = {**session, "rid": f"{mark}{session['rid']}"}
        else:
            request.rid = _renamed(request.rid, lambda rid: rid + _MARK + uuid.uuid4().hex[:16])

    def add(self, request: Any) -> None:
        self.submitted = self.submitted or now()
        # With n > 1 the request itself is never run. Each prompt runs once to fill the cache,
        # and then n times to generate.
        if any(request is known for known in self._requests):
            if getattr(request, "parallel_sample_num", 1) > 1:
                self._primers_to_come = request.batch_size
                return
            counts_prompt = counts_output = True
        else:
            counts_prompt = self._primers_to_come > 0
            counts_output = not counts_prompt
            self._primers_to_come -= counts_prompt
        for rid in request.rid if isinstance(request.rid, list) else [request.rid]:
            state = self._manager.rid_to_state[rid]
            self._sequences.append(
                _Sequence(rid, state, counts_prompt=counts_prompt, counts_output=counts_output)
            )

    def counts(self) -> Usage:
        def count(name: str, of_prompts: bool) -> int | None:
            wanted = (
                s for s in self._sequences if (s.counts_prompt if of_prompts else s.counts_output)
            )
            return total([first_count(sequence.meta.get(name)) for sequence in wanted])

        return Usage(
            prompt_tokens=count("prompt_tokens", of_prompts=True),
            completion_tokens=count("completion_tokens", of_prompts=False),
            reasoning_tokens=count("reasoning_tokens", of_prompts=False),
            cached_tokens=count("cached_tokens", of_prompts=True),
        )

    async def abort(self) -> None:
        # A state goes when the scheduler's last output for it arrives, which confirms the abort.
        states = self._manager.rid_to_state
        while live := [s for s in self._sequences if states.get(s.rid) is s.state]:
            if not any(sequence.state.dispatched for sequence in live):
                return  # an abort ahead of its request would be lost; the cancel drops these
            for sequence in live:
                if sequence.state.dispatched:
                    self._manager.abort_request(sequence.rid)  # SGLang sends it only once
            await asyncio.sleep(_POLL_SECONDS)
