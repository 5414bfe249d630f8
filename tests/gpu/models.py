"""The keys that decide the cache, for some well-known models."""


def dense(family, layers, hidden, heads, kv_heads, **rest):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **rest,
    }


SMOLLM2 = dense("llama", 30, 576, 9, 3, torch_dtype="bfloat16")
LLAMA_8B = dense("llama", 32, 4096, 32, 8, max_position_embeddings=131072)
QWEN_32B = dense("qwen3", 64, 5120, 64, 8, head_dim=128, sliding_window=None)
QWEN_MOE = dense("qwen3_moe", 48, 2048, 32, 4, head_dim=128, num_experts=128)
DEEPSEEK = dense("deepseek_v3", 61, 7168, 128, 128, kv_lora_rank=512, qk_rope_head_dim=64)
GPT_OSS = dense("gpt_oss", 36, 2880, 64, 8, head_dim=64, sliding_window=128) | {
    "layer_types": ["sliding_attention", "full_attention"] * 18
}
QWEN_35 = {
    "model_type": "qwen3_5_moe",
    "text_config": dense("qwen3_5_moe_text", 40, 2048, 16, 2, head_dim=256)
    | {
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
    },
}
NEMOTRON = dense("nemotron_h", 52, 2688, 32, 2, head_dim=128) | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "conv_kernel": 4,
    "expand": 2,
    "mamba_head_dim": 64,
    "mamba_num_heads": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "time_step_limit": [0.0, float("inf")],
}
