"""What transformers knows of a `model_type` and a config need not say."""

from typing import Any

# The usual name of a key, and what other families call it.
SYNONYMS = {
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "head_dim": ("kv_channels",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length"),
    "dtype": ("torch_dtype",),
    "layer_types": ("layers_block_type",),
    "sliding_window_pattern": ("_sliding_window_pattern", "global_attn_every_n_layers"),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_n_groups": ("n_groups",),
    "mamba_expand": ("expand",),
}

# Each head has its own keys and values, unless the config says otherwise.
MULTI_HEAD = frozenset(
    {"llama", "gpt2", "gpt_neox", "gptj", "opt", "bloom", "codegen", "phi", "phi3", "olmo"}
    | {"olmo2", "cohere", "persimmon", "biogpt", "falcon", "gpt_bigcode", "qwen", "baichuan"}
)
# A `sliding_window` holds for every layer. In other families it may hold for only some.
ALL_SLIDING = frozenset(
    {"mistral", "mixtral", "ministral", "ministral3", "phi3", "phi4mm", "phi4_multimodal"}
    | {"phimoe", "starcoder2", "qwen3_moe"}
)
# The first `max_window_layers` layers are full, and the rest slide.
SLIDING_LAST = frozenset(
    {"qwen2", "qwen3", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text", "dots1"}
)
ALL_MAMBA = frozenset({"mamba", "mamba2", "falcon_mamba"})
# They look ordinary, and their caches are not.
UNSUPPORTED = frozenset(
    {"mimo_v2_flash", "longcat_flash", "zamba", "zamba2", "zaya", "hrm_text", "moshi"}
)

_GEMMA = {"head_dim": 256}
_QWEN = {"use_sliding_window": False}
_QWEN_LINEAR = {"head_dim": 256, "full_attention_interval": 4}
_GEMMA_4 = _GEMMA | {"global_head_dim": 512, "sliding_window_pattern": 6}
DEFAULTS: dict[str, dict[str, Any]] = {
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "falcon": {"multi_query": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "gemma3n_text": _GEMMA | {"sliding_window_pattern": 5, "num_kv_shared_layers": 15},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "llama4_text": {"head_dim": 128, "attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    "mistral": {"sliding_window": 4096},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN_LINEAR,
    "qwen3_5_text": _QWEN_LINEAR,
    "qwen3_5_moe_text": _QWEN_LINEAR,
}

# Inside a `text_config`, transformers used to leave out whatever equalled its default.
_SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
NESTED_DEFAULTS: dict[str, dict[str, Any]] = {
    family: dict(zip(_SHAPE, shape, strict=True))
    for family, shape in {
        "llama": (32, 4096, 32, None, 2048),
        "mistral": (32, 4096, 32, 8, 131072),
        "qwen2": (32, 4096, 32, 32, 32768),
        "gemma": (28, 3072, 16, 16, 8192),
        "gemma2": (26, 2304, 8, 4, 8192),
        "gemma3_text": (26, 2304, 8, 4, 131072),
    }.items()
}
