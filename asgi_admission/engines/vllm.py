"""vLLM, from inside an API server that was started with `--middleware`."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..gate.limits import EngineQueue
from ..host.layers import inner_layer
from ..protocols.tokens import first_count
from .base import STANDING_SECONDS, Capacity, Engine, HasEmptied, Options, Priorities
from .hooks import Faults, now, require
from .job import current_job
from .load import Gauge, part_of
from .server_state import Waiting
from .vllm_job import VLLMJob

_PATHS = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/responses"),
    *("/v1/messages", "/invocations", "/inference/v1/generate", "/generative_scoring"),
    *("/v1/systemone", "/v1/decisions", "/cohere/v2/chat", "/v1/embeddings", "/v2/embed"),
    *("/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
)
# These are set up with the role `kv_both` on either node. So are caches on disk or in host memory.
_BETWEEN_NODES = re.compile("Nixl|P2p|MoRIIO|Mooncake(?!Store)")
# A sliding window or a Mamba state costs the same for any request, so the room depends on the
# requests' length. vLLM states it for the longest that it allows, which is the best case.
_TYPICAL_LENGTH = 16_384
_BLOCKS_OF_A_STATE = 2  # a Mamba layer's present state, and the one that it was copied from
_HOST_TIERS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector")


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
        self.app_state = state
        self.client: Any = getattr(state, "engine_client", None)
        self.config: Any = getattr(state, "vllm_config", None)
        self._outputs = 0
        self._authentication = inner_layer(
            inner_app, lambda layer: layer.__name__ == "AuthenticationMiddleware"
        )

    def options(self) -> Options:
        config, args = self.config, getattr(self.app_state, "args", None)
        policy = getattr(getattr(config, "scheduler_config", None), "policy", None)
        return Options(
            priorities=Priorities(True, b"x-vllm-priority", 0) if policy == "priority" else None,
            keepalive=float(getattr(args, "sse_keep_alive_interval", None) or 0) or None,
            is_disaggregated=_is_disaggregated(config),
            cache_window=_cache_window(config),
        )

    async def capacity(self) -> Capacity:
        config = self.app_state.vllm_config
        parallel = config.parallel_config
        engines = parallel.data_parallel_size
        names = ("local_engines_only", "data_parallel_hybrid_lb", "data_parallel_external_lb")
        if any(getattr(parallel, name, False) for name in names):  # a balancer spreads the rest
            engines = parallel.data_parallel_size_local
        scheduler = config.scheduler_config
        return Capacity(
            batch_size=getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs,
            data_parallel_size=max(1, engines),
            api_processes=max(1, parallel._api_process_count),
            kv_cache_tokens=first_count(getattr(config.cache_config, "kv_cache_size_tokens", None)),
        )

    async def with_cache(self, capacity: Capacity) -> Capacity:
        config, cache, on_device = self.config, self.config.cache_config, capacity.kv_cache_tokens
        if not on_device:
            return capacity
        groups = await _groups_of(self.client)
        if any(group.kind == "mamba" or group.sliding_window for group in groups):
            length = min(config.model_config.max_model_len, _TYPICAL_LENGTH)
            blocks = cache.num_gpu_blocks // capacity.data_parallel_size  # it sums all engines
            of_a_request = sum(_blocks(each, length) for each in groups)
            on_device = min(on_device, blocks * length // of_a_request)
        capacity = replace(capacity, kv_cache_tokens=on_device)
        if not getattr(cache, "enable_prefix_caching", False):
            return capacity
        # The host tier keeps a copy of what is on the device, so the two do not add up.
        in_host = int(size / _bytes_per_token(config)) if (size := _host_bytes(config)) else 0
        return replace(
            capacity, prefix_cache_tokens=max(on_device, in_host), cache_block=cache.block_size
        )

    def emptying_methods(self) -> tuple[object, dict[str, HasEmptied]]:
        def reaches_host(call: dict[str, Any]) -> bool:
            return call.get("reset_connector", True) or not _host_bytes(self.config)

        # Without this, `checkpoint_prepare` is an older method that leaves the cache alone.
        has_checkpoints = hasattr(self.client, "checkpoint_state")
        return self.client, {
            # Early releases do not say whether a reset worked.
            "reset_prefix_cache": lambda call, worked: worked is not False and reaches_host(call),
            "sleep": lambda call, _: call["level"] >= 1 and reaches_host(call),
            "pause_generation": lambda call, _: call.get("clear_cache", True),
            "release_kv_cache_memory": lambda call, _: reaches_host(call),
            "checkpoint_prepare": lambda _, refusal: has_checkpoints and refusal is None,
        }

    def hook_jobs(self, faults: Faults) -> None:
        client = self.app_state.engine_client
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
        if not getattr(self.app_state, "enable_server_load_tracking", False):
            return body
        load = json.loads(body)
        load["server_load"] += requests
        return json.dumps(load, separators=(",", ":")).encode()

    def is_dead(self) -> bool:
        return bool(getattr(self.client, "errored", False))

    def take_progress(self) -> int:
        outputs, self._outputs = self._outputs, 0
        return outputs

    def begin(self, scope: Scope) -> VLLMJob:
        return VLLMJob(self.client, scope)

    async def queue(self, capacity: Capacity) -> EngineQueue:
        time = now()
        submitting, in_batch, newest_started = 0, 0, 0.0
        waiting_since = []
        for job in self.jobs:
            if job.submitted is None:
                submitting += job.is_submitting(time)
            elif job.is_waiting():
                waiting_since.append(job.submitted)
            else:
                in_batch += len(job.live())
                newest_started = max(newest_started, job.submitted)
        # In a queue that goes by arrival, one that was overtaken waits for something of its own,
        # such as its grammar. Where warm requests go first, it is only cold.
        config = self.config
        queued = [each for each in waiting_since if each > newest_started or _cache_window(config)]
        standing = bool(queued) and time - min(queued) > STANDING_SECONDS
        # A request that waits for its LoRA adapter or a remote cache keeps nobody else out.
        has_remote_cache = any(name not in _HOST_TIERS for name, _ in _connectors_of(config))
        skips = getattr(config, "lora_config", None) or has_remote_cache
        standing = standing and in_batch < capacity.share and not skips
        return EngineQueue(len(queued) + submitting, standing)

    async def own_refusal(self, scope: Scope) -> list[Message]:
        # vLLM's own check decides, with nothing behind it: no request can reach the app this way.
        if self._authentication is None:
            if getattr(getattr(self.app_state, "args", None), "api_key", None):
                raise AttributeError(name="AuthenticationMiddleware")
            return []
        answer: list[Message] = []

        async def keep(message: Message) -> None:
            answer.append(message)

        await self._authentication(_let_in)(scope, _no_body, keep)
        return answer


def _connectors_of(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and settings of each KV connector, with a `MultiConnector` taken apart."""
    transfer = getattr(config, "kv_transfer_config", None)
    if name := getattr(transfer, "kv_connector", None):
        settings = getattr(transfer, "kv_connector_extra_config", None) or {}
        if not settings.get("connectors"):
            yield name, settings
        for each in settings.get("connectors", ()):
            yield each.get("kv_connector") or "", each.get("kv_connector_extra_config") or {}


def _is_disaggregated(config: Any) -> bool:
    return any(
        config.kv_transfer_config.kv_role != "kv_both" or _BETWEEN_NODES.search(name)
        for name, _ in _connectors_of(config)
    )


def _cache_window(config: Any) -> int:
    scheduler = getattr(config, "scheduler_config", None)
    window: int = getattr(scheduler, "cache_aware_admission_window", 0)
    if window and config.cache_config.enable_prefix_caching:
        return window if getattr(scheduler, "policy", "fcfs") == "fcfs" else 0
    return 0


async def _groups_of(client: Any) -> list[Any]:
    """Of layers of one kind. All groups take their blocks from the same pool."""
    if hasattr(client, "get_kv_cache_group_metadata"):
        return list(client.get_kv_cache_group_metadata())
    if not hasattr(client, "engine_core"):
        return []
    # In 0.32, only the engine's own process has them.
    groups = await client.engine_core.call_utility_async("get_kv_cache_group_metadata")
    return [SimpleNamespace(**group) for group in groups]


def _blocks(group: Any, length: int) -> int:
    if group.kind == "mamba":
        return _BLOCKS_OF_A_STATE
    # A window seldom begins where a block does.
    kept = min(length, group.sliding_window + group.block_size) if group.sliding_window else length
    return math.ceil(kept / int(group.block_size))


def _host_bytes(config: Any) -> float:
    if gibibytes := getattr(config.cache_config, "kv_offloading_size", None):
        return float(gibibytes * 2**30)
    sizes = (float(each.get("cpu_bytes_to_use") or 0) for _, each in _connectors_of(config))
    return max(sizes, default=0)


def _bytes_per_token(config: Any) -> float:
    """On all tensor-parallel ranks, and as if every layer kept every token."""
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_kv_heads(parallel) * parallel.tensor_parallel_size
    vectors = 1 if model.use_mla else 2  # one latent, or a key and a value
    values = model.get_total_num_hidden_layers() * heads * vectors * model.get_head_size()
    is_quantized = config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")
    return float(values * (1 if is_quantized else model.dtype.itemsize))


async def _let_in(scope: Scope, receive: Receive, send: Send) -> None:
    pass


async def _no_body() -> Message:
    raise RuntimeError("authentication is not expected to read the body")
