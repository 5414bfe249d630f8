"""The computed size against the cache that transformers really builds.

It needs no engine, only torch and transformers beside the [test] extra:

python -m pytest -o addopts= --timeout 900 tests/engines/test_kv_cache.py
"""

import pytest

from asgi_admission.gpu.need import read_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 8, "num_key_value_heads": 4}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
MAMBA_2 = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 16}


def layers_after(model, tokens):
    with torch.no_grad():
        return model(torch.ones(1, tokens, dtype=torch.long), use_cache=True).past_key_values.layers


def size_of(layers, *names):
    held = [getattr(layer, name, None) for layer in layers for name in names]
    tensors = [t for item in held for t in (item.values() if isinstance(item, dict) else [item])]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def test_smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="auto")
    built = size_of(layers_after(model, 100), "keys", "values")
    assert built == read_model(SMOLLM2).bytes_for(100) == 2_304_000


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8}),
        ("deepseek_v3", LATENT | {"first_k_dense_replace": 4}),
        ("qwen3_5_text", DELTA_NET),
        ("nemotron_h", MAMBA_2 | {"hybrid_override_pattern": "M*M-"}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    ],
)
def test_tiny_random_models(tmp_path, family, shape):
    config = transformers.AutoConfig.for_model(family, **TINY | shape, dtype="float32")
    config.save_pretrained(tmp_path)
    layers = layers_after(transformers.AutoModelForCausalLM.from_config(config).eval(), 20)
    cache = read_model(str(tmp_path))

    # Between steps, transformers drops the oldest token of a window, and keeps a fourth input of
    # a convolution that needs only three.
    dropped = sum(window.per_token for window in cache.windows)
    assert size_of(layers, "keys", "values") == cache.bytes_for(20) - cache.per_request - dropped
    convolved = size_of(layers, "conv_states") * 3 // 4
    assert size_of(layers, "recurrent_states") + convolved == cache.per_request
