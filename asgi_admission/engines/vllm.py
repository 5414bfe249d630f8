"""vLLM, from inside an API server that was started with `--middleware`.

Everything comes from the output processor's state for each sequence. That exists on every API
server, with or without statistics, and has an id that no client can choose.
"""

import asyncio
import inspect
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..gate.limits import EngineQueue
from ..protocols.layers import inner_layer
from ..protocols.tokens import Usage, first_count, total
from .base import (
    STANDING_SECONDS,
    SUBMITTING_SECONDS,
    Capacity,
    Engine,
    Job,
    Options,
    Priorities,
    current_job,
    now,
    require,
)
from .faults import Faults
from .load import Gauge, part_of
from .server_state import Waiting

_PATHS = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/responses"),
    *("/v1/messages", "/invocations", "/inference/v1/generate", "/generative_scoring"),
    *("/v1/systemone", "/v1/decisions", "/cohere/v2/chat", "/v1/embeddings", "/v2/embed"),
    *("/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
)
# These are set up with the role `kv_both` on either node. So are caches on disk or in host memory.
_BETWEEN_NODES = re.compile("Nixl|P2p|MoRIIO|MooncakeConnector")


class VLLM(Engine):
    name = "vllm"
    routes = tuple(f"POST {path}" for path in _PATHS)
    waiting_gauges = (
        Gauge(b"vllm:num_requests_waiting", b"engine"),
        Gauge(b"vllm:num_requests_waiting_by_reason", b"engine", (b"reason", b"capacity")),
    )

    @classmethod
    def find(cls, outer_app: object, inner_app: ASGIApp) -> "VLLM | None":
        state = getattr(outer_app, "state", None)
        marks = sum(hasattr(state, name) for name in ("engine_client", "vllm_config", "args"))
        return cls(state, inner_app) if marks >= 2 else None

    def __init__(self, state: Any, inner_app: ASGIApp) -> None:
        super().__init__()
        self.version = getattr(sys.modules.get("vllm"), "__version__", None)
        self.app_state = self._state = state
        self._outputs = 0
        self._authentication = inner_layer(
            inner_app, lambda layer: layer.__name__ == "AuthenticationMiddleware"
        )

    @property
    def client(self) -> Any:
        return getattr(self._state, "engine_client", None)

    def options(self) -> Options:
        config, args = getattr(self._state, "vllm_config", None), getattr(self._state, "args", None)
        policy = getattr(getattr(config, "scheduler_config", None), "policy", None)
        return Options(
            priorities=Priorities(True, b"x-vllm-priority", 0) if policy == "priority" else None,
            keepalive=float(getattr(args, "sse_keep_alive_interval", None) or 0) or None,
            is_disaggregated=_is_disaggregated(getattr(config, "kv_transfer_config", None)),
        )

    async def capacity(self) -> Capacity:
        config = self._state.vllm_config
        parallel = config.parallel_config
        engines = parallel.data_parallel_size
        names = ("local_engines_only", "data_parallel_hybrid_lb", "data_parallel_external_lb")
        if any(getattr(parallel, name, False) for name in names):  # a balancer spreads the rest
            engines = parallel.data_parallel_size_local
        return Capacity(
            batch_size=int(config.scheduler_config.max_num_seqs),
            data_parallel_size=max(1, engines),
            api_processes=max(1, parallel._api_process_count),
            kv_cache_tokens=first_count(getattr(config.cache_config, "kv_cache_size_tokens", None)),
        )

    def hook_jobs(self, faults: Faults) -> None:
        client = self._state.engine_client
        outputs = client.output_processor
        require(client, "abort", "is_sleeping", "errored")
        require(outputs, "request_states")
        add_request, process_outputs = outputs.add_request, outputs.process_outputs

        def noting_add_request(*args: Any, **kwargs: Any) -> Any:
            known = len(outputs.request_states)
            result = add_request(*args, **kwargs)
            job = current_job.get()
            if isinstance(job, VLLMJob) and len(outputs.request_states) > known:
                with faults.guarded("jobs"):
                    job.add(next(reversed(outputs.request_states.values())))
            return result

        def counting_outputs(*args: Any, **kwargs: Any) -> Any:
            self._outputs += 1
            return process_outputs(*args, **kwargs)

        outputs.add_request, outputs.process_outputs = noting_add_request, counting_outputs

    def hook_load(self, waiting: Callable[[], Waiting], capacity: Capacity) -> None:
        # The module has moved between releases, and the first ones have none.
        found = (
            name for name in list(sys.modules) if re.fullmatch(r"vllm\..*\.orca_metrics", name)
        )
        orca: Any = sys.modules.get(next(found, ""))
        if orca is None:
            return
        engines_own = orca.get_named_metrics_from_prometheus

        def with_our_waiters() -> list[tuple[str, float]]:
            metrics, sequences = list(engines_own()), waiting().sequences
            places = [i for i, (name, _) in enumerate(metrics) if name == "num_requests_waiting"]
            for rank, place in enumerate(places):
                name, value = metrics[place]
                metrics[place] = name, value + part_of(sequences, rank, len(places))
            return metrics

        orca.get_named_metrics_from_prometheus = with_our_waiters

    def add_to_server_load(self, body: bytes, requests: int) -> bytes:
        """`/load` counts the HTTP requests of the one process that answers."""
        if not getattr(self._state, "enable_server_load_tracking", False):
            return body
        load = json.loads(body)
        load["server_load"] += requests
        return json.dumps(load, separators=(",", ":")).encode()

    def is_dead(self) -> bool:
        return bool(getattr(self.client, "errored", False))

    def take_progress(self) -> int:
        outputs, self._outputs = self._outputs, 0
        return outputs

    def begin(self, scope: Scope) -> Job:
        return VLLMJob(self._state.engine_client, scope)

    async def queue(self, capacity: Capacity) -> EngineQueue:
        time = now()
        submitting, in_batch, newest_started = 0, 0, 0.0
        waiting_since = []
        for job in self.jobs:
            if job.submitted is None:
                submitting += time - job.admitted < SUBMITTING_SECONDS
            elif job.is_waiting():
                waiting_since.append(job.submitted)
            else:
                in_batch += len(job.live())
                newest_started = max(newest_started, job.submitted)
        # One that was overtaken waits for something of its own, such as its grammar.
        queued = [since for since in waiting_since if since > newest_started]
        standing = bool(queued) and time - min(queued) > STANDING_SECONDS
        # A request that waits for its LoRA adapter or a remote cache keeps nobody else out.
        config = self._state.vllm_config
        skips = any(getattr(config, name, None) for name in ("lora_config", "kv_transfer_config"))
        standing = standing and in_batch < capacity.share and not skips
        return EngineQueue(len(queued) + submitting, standing)

    async def own_refusal(self, scope: Scope) -> list[Message]:
        # vLLM's own check decides, with nothing behind it: no request can reach the app this way.
        if self._authentication is None:
            if getattr(getattr(self._state, "args", None), "api_key", None):
                raise AttributeError(name="AuthenticationMiddleware")
            return []
        answer: list[Message] = []

        async def keep(message: Message) -> None:
            answer.append(message)

        await self._authentication(_let_in)(scope, _no_body, keep)
        return answer


def _is_disaggregated(transfer: Any) -> bool:
    if not getattr(transfer, "kv_connector", None):
        return False
    joined = (transfer.kv_connector_extra_config or {}).get("connectors", ())  # a MultiConnector's
    names = (transfer.kv_connector, *(each.get("kv_connector") or "" for each in joined))
    return transfer.kv_role != "kv_both" or any(map(_BETWEEN_NODES.search, names))


def _output_tokens(detokenizer: Any) -> int | None:
    if detokenizer is None:
        return 0
    count = getattr(detokenizer, "num_output_tokens", None)  # 0.15 has only the list
    return first_count(count() if count else len(detokenizer.output_token_ids))


async def _let_in(scope: Scope, receive: Receive, send: Send) -> None:
    pass


async def _no_body() -> Message:
    raise RuntimeError("authentication is not expected to read the body")


class VLLMJob(Job):
    def __init__(self, client: Any, scope: Scope) -> None:
        super().__init__()
        self._client = client
        self._scope_state = scope.setdefault("state", {})
        self._sequences: list[Any] = []
        self._confirmed = 0

    def add(self, sequence: Any) -> None:
        require(sequence, "request_id", "parent_req", "request_index", "prompt_len")
        require(sequence, "detokenizer", "is_prefilling", "num_cached_tokens")
        self._sequences.append(sequence)
        self.submitted = self.submitted or now()

    def live(self) -> list[Any]:
        states = self._client.output_processor.request_states
        return [s for s in self._sequences if states.get(s.request_id) is s]

    def is_waiting(self) -> bool:
        # Pooling has no detokenizer, and no first token to show that it has started.
        first = self._sequences[0]
        return first.is_prefilling and first.detokenizer is not None and bool(self.live())

    def usage(self) -> Usage:
        final = getattr(self._scope_state.get("request_metadata"), "final_usage_info", None)
        # The choices of one request share their prompt.
        prompts = [s for s in self._sequences if s.parent_req is None or s.request_index == 0]
        counted = Usage(
            prompt_tokens=total([first_count(s.prompt_len) for s in prompts]),
            completion_tokens=total([_output_tokens(s.detokenizer) for s in self._sequences]),
            cached_tokens=total(
                [None if s.is_prefilling else first_count(s.num_cached_tokens) for s in prompts]
            ),
        )
        if final is None or self._confirmed:  # after an abort, its own tally may stop short
            return counted
        stated = Usage(first_count(final.prompt_tokens), first_count(final.completion_tokens))
        return stated.over(counted)

    async def stop(self) -> None:
        if self._confirmed == len(self._sequences) or self._client.errored:
            return
        self._confirmed = len(self._sequences)
        try:
            await self._abort()
        except Exception:
            if not self._client.errored:  # one that has shut down meanwhile runs nothing
                raise

    async def _abort(self) -> None:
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
