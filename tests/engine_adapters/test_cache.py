"""The size of the engines' prefix caches, and what empties them."""

import sys
from types import SimpleNamespace as Fields

import pytest

from tests.harness import Call, until

from . import sglang_double, vllm_double
from .inside import services_of, started

pytestmark = pytest.mark.anyio
GIB = 1 << 30
FULL = Fields(kind="full_attention", block_size=16, sliding_window=None)
WINDOW = Fields(kind="sliding_window", block_size=16, sliding_window=1008)
MAMBA = Fields(kind="mamba", block_size=512, sliding_window=None)


def llama_on_vllm(*, cache=(), use_mla=False, **shape):
    """A token takes 131,072 bytes, on two cards."""
    engine = vllm_double.Double(**shape)
    vars(engine.config.cache_config).update({"enable_prefix_caching": True, **dict(cache)})
    engine.config.parallel_config.tensor_parallel_size = 2
    engine.config.model_config = Fields(
        max_model_len=131_072,
        use_mla=use_mla,
        dtype=Fields(itemsize=2),
        get_total_num_hidden_layers=lambda: 32,
        get_num_kv_heads=lambda parallel: 8 // parallel.tensor_parallel_size,
        get_head_size=lambda: 128,
    )
    return engine


async def count_resets(engine):
    await started(engine)
    resets = []
    services_of(engine).controller.empty_cache = lambda: resets.append(True)
    return resets


@pytest.mark.parametrize(
    ("cache", "use_mla", "tokens"),
    [
        ({}, False, 100_000),
        ({"enable_prefix_caching": False, "kv_offloading_size": 64}, False, None),
        ({"kv_offloading_size": 64}, False, 524_288),
        ({"kv_offloading_size": 64, "cache_dtype": "fp8"}, False, 1_048_576),
        ({"kv_offloading_size": 64}, True, 1_048_576),
        ({"kv_offloading_size": 4}, False, 100_000),
    ],
)
async def test_vllms_cache_is_its_larger_tier(log, cache, use_mla, tokens):
    capacity = (await started(llama_on_vllm(cache=cache, use_mla=use_mla))).capacity
    assert (capacity.prefix_cache_tokens, capacity.kv_cache_tokens) == (tokens, 100_000)
    assert capacity.cache_block == (16 if tokens else 1)


@pytest.mark.parametrize("is_one_of_several", [False, True])
async def test_a_host_tier_may_be_given_as_a_connector(log, is_one_of_several):
    engine = llama_on_vllm()
    size = {"cpu_bytes_to_use": 64 * GIB}
    connector = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": size}
    if is_one_of_several:
        joined = {"connectors": [connector]}
        connector = {"kv_connector": "MultiConnector", "kv_connector_extra_config": joined}
    engine.config.kv_transfer_config = Fields(kv_role="kv_both", **connector)
    assert (await started(engine)).capacity.prefix_cache_tokens == 524_288


@pytest.mark.parametrize("release", ["0.32", "0.36"])
@pytest.mark.parametrize(
    ("groups", "blocks", "tokens"),
    [
        ([FULL], 1, 100_000),
        ([FULL, *[WINDOW] * 5], 5 * (1024 + 5 * 64), 5 * 16_384),
        ([Fields(**{**vars(FULL), "block_size": 512}), *[MAMBA] * 3], 5 * (32 + 3 * 2), 5 * 16_384),
    ],
)
async def test_windows_and_states_take_their_room_from_each_request(
    log, release, groups, blocks, tokens
):
    async def ask_the_core(method):
        return {"get_kv_cache_group_metadata": [vars(each) for each in groups]}[method]

    engine = llama_on_vllm(cache={"num_gpu_blocks": 2 * blocks}, engines=2)
    if release == "0.32":
        engine.engine_core = Fields(call_utility_async=ask_the_core)
    else:
        engine.get_kv_cache_group_metadata = lambda: groups
    capacity = (await started(engine)).capacity
    assert capacity.prefix_cache_tokens == capacity.kv_cache_tokens == tokens


async def test_a_cache_that_cannot_be_sized_leaves_the_rest_of_the_sizing(log):
    engine = llama_on_vllm(cache={"kv_offloading_size": 64})
    del engine.config.model_config.get_head_size
    capacity = (await started(engine)).capacity
    permits = log.only("started")["settings"]["max_concurrent"]
    assert (permits, capacity.prefix_cache_tokens) == (6, None)
    assert "ADMISSION_CACHE_TOKENS" in log.only("warning")["message"]


@pytest.mark.parametrize(
    ("order", "without_host", "with_host"),
    [
        (lambda engine: engine.reset_prefix_cache(), 1, 0),
        (lambda engine: engine.reset_prefix_cache(False, True), 1, 1),
        (lambda engine: engine.sleep(), 1, 1),
        (lambda engine: engine.sleep(level=0), 0, 0),
        (lambda engine: engine.sleep(2, "abort", False), 1, 0),
        (lambda engine: engine.pause_generation(), 1, 1),
        (lambda engine: engine.pause_generation(clear_cache=False), 0, 0),
        (lambda engine: engine.checkpoint_prepare(), 1, 1),
    ],
)
async def test_what_empties_vllms_cache(log, order, without_host, with_host):
    for host_size, expected in ((None, without_host), (64, with_host)):
        engine = llama_on_vllm(cache={"kv_offloading_size": host_size})
        resets = await count_resets(engine)
        await order(engine)
        assert len(resets) == expected


async def test_what_vllm_turns_down_empties_nothing(log):
    engine = llama_on_vllm()
    resets, call = await count_resets(engine), engine.call()
    await call.got_bytes.wait()
    assert await engine.reset_prefix_cache() is False
    with pytest.raises(RuntimeError):
        await engine.release_kv_cache_memory()
    engine.asleep = True
    assert await engine.checkpoint_prepare() == "It must be awake."
    assert resets == []
    await engine.release_kv_cache_memory()
    assert len(resets) == 1
    await engine.finish(call)


async def test_a_reset_reaches_every_api_process(log):
    told, other = llama_on_vllm(processes=2), llama_on_vllm(processes=2)
    resets = await count_resets(told), await count_resets(other)
    await told.reset_prefix_cache()
    await until(lambda: resets[1])
    assert resets == ([True], [True])


@pytest.mark.parametrize(
    ("memory", "tokens"),
    [
        ({}, 100_000),
        ({"disable_radix_cache": True}, None),
        ({"hicache_ratio": 3}, 100_000),
        ({"enable_hierarchical_cache": True}, 200_000),
        ({"enable_hierarchical_cache": True, "hicache_ratio": 3}, 300_000),
        ({"enable_hierarchical_cache": True, "hicache_ratio": 3, "hicache_size": 64}, 596_046),
        ({"enable_hierarchical_cache": True, "hicache_host_memory_mode": "buffer_only"}, 100_000),
    ],
)
async def test_sglangs_cache_follows_its_resolved_settings(log, monkeypatch, memory, tokens):
    resolved = Fields(
        get_memory=lambda: Fields(**memory), get_schedule=lambda: Fields(page_size=64)
    )
    monkeypatch.setitem(sys.modules, "sglang.srt.runtime_context", resolved)
    engine = sglang_double.Double(monkeypatch)
    engine.server_args.page_size, engine.load.memory = None, Fields(kv_cache_gb=10)
    capacity = (await started(engine)).capacity
    assert (capacity.prefix_cache_tokens, capacity.cache_block) == (tokens, 64 if tokens else 1)


@pytest.mark.parametrize(
    ("order", "is_busy", "expected"),
    [
        (lambda engine: engine.flush_cache(), False, 1),
        (lambda engine: engine.flush_cache(), True, 0),
        (lambda engine: engine.update_weights_from_disk(Fields(flush_cache=True)), False, 1),
        (lambda engine: engine.update_weights_from_disk(Fields(flush_cache=True)), True, 0),
        (lambda engine: engine.update_weights_from_disk(Fields(flush_cache=False)), False, 0),
        (lambda engine: engine.release_memory_occupation(Fields(tags=None)), False, 1),
        (lambda engine: engine.release_memory_occupation(Fields(tags=["kv_cache"])), False, 1),
        (lambda engine: engine.release_memory_occupation(Fields(tags=["weights"])), False, 0),
    ],
)
async def test_what_empties_sglangs_cache(log, monkeypatch, order, is_busy, expected):
    engine = sglang_double.Double(monkeypatch)
    resets, calls = await count_resets(engine), [Call(engine.app)] if is_busy else []
    await until(lambda: len(engine.rid_to_state) == len(calls))
    await order(engine)
    assert len(resets) == expected
    await engine.finish(*calls)


async def test_a_reply_that_is_not_understood_still_reaches_its_caller(log, monkeypatch):
    async def flush_cache():
        return "flushed"

    engine = sglang_double.Double(monkeypatch)
    engine.flush_cache = flush_cache
    await started(engine)
    assert await engine.flush_cache() == "flushed"
    assert "has no `success`" in log.only("warning")["message"]
