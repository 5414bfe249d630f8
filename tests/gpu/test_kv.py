import json

import pytest

from asgi_admission.gpu.model_config import ModelError
from asgi_admission.gpu.need import KvCache, read_model

from . import models
from .fake_card import MIB
from .models import dense

LAYER = 2 * 2 * 16 * 2  # bytes a token, in one layer of `small`
MAMBA = {"mamba_d_state": 8, "mamba_d_conv": 4, "mamba_expand": 2}


def small(family="llama", **rest):
    return dense(family, 12, 64, 4, 2, head_dim=16) | rest


@pytest.fixture
def cache_of(tmp_path):
    def cache_of(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model(str(tmp_path))

    return cache_of


@pytest.mark.parametrize(
    ("config", "per_token", "state_mib"),
    [
        (models.LLAMA_8B, 131_072, 0),
        (models.QWEN_32B, 262_144, 0),
        (models.QWEN_MOE, 98_304, 0),
        (models.DEEPSEEK, 70_272, 0),
        (models.GPT_OSS, 36_864, 0),
        (models.QWEN_35, 20_480, 61),
        (models.NEMOTRON, 6_144, 47),
    ],
)
def test_well_known_models(cache_of, config, per_token, state_mib):
    cache = cache_of(config)
    assert (cache.per_token, round(cache.per_request / MIB)) == (per_token, state_mib)
    assert cache.bytes_for(10_001) - cache.bytes_for(10_000) == per_token
    assert cache.bytes_for(0) == cache.per_request


def test_smollm2_is_as_transformers_was_seen_to_build_it(cache_of):
    """tests/engines/test_kv_cache.py measures it."""
    assert cache_of(models.SMOLLM2).bytes_for(100) == 2_304_000


def test_a_sliding_layer_stops_growing_at_its_window(cache_of):
    cache = cache_of(models.GPT_OSS)
    assert [cache.bytes_for(n) // 36_864 for n in (1, 128, 129, 1000)] == [2, 256, 257, 1128]


def test_a_flat_cost_rounds_an_estimate_up():
    assert KvCache(1000).bytes_for(2.1) == 3000


@pytest.mark.parametrize(
    ("config", "full", "sliding"),
    [
        (small("mistral", sliding_window=32), 0, 12),
        (small("mistral", sliding_window=None), 12, 0),
        (small("qwen2", sliding_window=32, use_sliding_window=False), 12, 0),
        (small("qwen2", sliding_window=32, use_sliding_window=True, max_window_layers=8), 8, 4),
        (small("gemma2", sliding_window=32), 6, 6),
        (small("gemma3_text", sliding_window=32, sliding_window_pattern=4), 3, 9),
        (small("gemma3n_text", sliding_window=32, num_kv_shared_layers=4), 1, 7),
        (small("gemma4_text", sliding_window=32, global_head_dim=48), 2 * 3, 10),
        (small("exaone4", sliding_window=32, sliding_window_pattern="LLLG"), 3, 9),
        (small("llama4_text", attention_chunk_size=32, no_rope_layers=[]), 3, 9),
        (small("llama4_text", attention_chunk_size=32, no_rope_layers=[1, 0] * 6), 6, 6),
        (small(per_layer_config={"03": {"head_dim": 32}}), 13, 0),
        (small("jamba", attn_layer_period=8, attn_layer_offset=4, **MAMBA), 1, 0),
        (small("bamba", attn_layer_indices=[2, 5], **MAMBA), 2, 0),
        (small("falcon_h1", **MAMBA), 12, 0),
        (small("new", layers_block_type=["mamba", "attention", "mlp"] * 4, **MAMBA), 4, 0),
        (small("minimax_text_01", attn_type_list=[0, 0, 1] * 4), 4, 0),
        (small("lfm2", full_attn_idxs=[2], conv_L_cache=3), 1, 0),
        (small("hunyuan", use_mla=False, kv_lora_rank=512), 12, 0),
        (small(dtype="float32"), 24, 0),
        ({"dtype": "bfloat16", "text_config": small(torch_dtype="float32")}, 12, 0),
        ({"model_type": "gpt2", "n_layer": 12, "n_head": 4, "n_embd": 64}, 24, 0),
        ({"model_type": "gpt_bigcode", "n_layer": 12, "n_head": 4, "n_embd": 64}, 6, 0),
    ],
)
def test_each_way_to_state_the_layers(cache_of, config, full, sliding):
    cache = cache_of(config)
    assert cache.per_token == full * LAYER
    assert cache.bytes_for(100) - cache.per_request == (full * 100 + sliding * 32) * LAYER


def test_a_pure_mamba_model_costs_the_same_at_any_length(cache_of):
    config = {"model_type": "mamba", "num_hidden_layers": 2, "hidden_size": 64}
    cache = cache_of(config | {"state_size": 8, "conv_kernel": 4, "expand": 2})
    assert cache.bytes_for(1) == cache.bytes_for(1e6) == 2 * 128 * (8 * 4 + 3 * 2)


def test_a_text_config_may_leave_out_its_defaults(cache_of):
    assert cache_of({"text_config": {"model_type": "llama"}}).per_token == 524_288
    gemma = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    assert cache_of({"text_config": gemma}).per_token == 5 * 2 * 4 * 256 * 2


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        (None, 4096),
        ({"rope_type": "llama3", "factor": 8.0}, 4096),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}, 8192),
    ],
)
def test_the_longest_sequence_allows_for_a_stretched_rope(cache_of, rope, length):
    assert cache_of(small(max_position_embeddings=4096, rope_scaling=rope)).max_length == length


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "no num_hidden_layers"),
        ({"model_type": "rwkv", "num_hidden_layers": 2, "hidden_size": 8}, "num_attention_heads"),
        (small("bert", num_key_value_heads=None), "no num_key_value_heads"),
        (small("t5", is_encoder_decoder=True), "is_encoder_decoder"),
        (small("zamba2"), "not supported"),
        (small("new", layer_types=["novel"] * 12), "kind 'novel'"),
        (small("new", layer_types=["full_attention"]), "1 layers, not 12"),
        (small("new", layer_types=["linear_attention"] * 12), "recurrent layers' state"),
        (small("new", layer_types=["sliding_attention"] * 12), "no sliding_window"),
        (small("new", sliding_window=32), "in which layers"),
        (small("new", **MAMBA), "mamba_d_state"),
        (small("new", hybrid_override_pattern="-" * 12), "none of its layers"),
        (small(num_key_value_heads=[2, 4]), r"num_key_value_heads is \[2, 4\]"),
        (small(num_hidden_layers=0), "num_hidden_layers is 0"),
        (small(num_hidden_layers=10**12), "plausible"),
        (small(layer_types="full_attention"), "not a list"),
        (small(dtype="int4"), "dtype is 'int4'"),
        (small(head_dim=None, hidden_size=65), "do not divide"),
    ],
)
def test_what_is_not_understood_is_never_guessed(cache_of, config, cause):
    with pytest.raises(ModelError, match=f"{cause}.*ADMISSION_KV_BYTES_PER_TOKEN"):
        cache_of(config)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b"{,}", "not valid JSON.*line 1"),
        ("config.json", b"\xff\x00\xfe", "not valid JSON"),
        ("config.json", b"[]", "no JSON object"),
        ("model.gguf", b"GGUF", "is not a config.json"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        read_model(str(tmp_path / name))


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"has no config\.json"):
        read_model(str(tmp_path))


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_a_hub_name_is_looked_up_in_the_cache(tmp_path, monkeypatch, variable, below):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(ModelError, match=f"not in the hub's cache, {tmp_path}"):
        read_model("Maker/Model")

    folder = tmp_path / below / "models--Maker--Model"

    def download(revision, config):
        (folder / "snapshots" / revision).mkdir(parents=True)
        (folder / "snapshots" / revision / "config.json").write_text(json.dumps(config))

    download("old", models.SMOLLM2)
    assert read_model("maker/model").per_token == 23_040
    download("new", models.LLAMA_8B)
    with pytest.raises(ModelError, match="none is main"):
        read_model("Maker/Model")
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("new")
    assert read_model("Maker/Model").per_token == 131_072
