"""Overrides that make the tiny model a mixture of experts."""


def family(kind, *sizes):
    own = [f"model_type={kind}", "intermediate_size=32", "num_key_value_heads=2", *sizes]
    return " ".join(f"model.config.{one}" for one in own)


MIXTRAL = family("mixtral")
QWEN = family("qwen3_moe", "num_experts=6", "num_experts_per_tok=2", "moe_intermediate_size=16")
DEEPSEEK = family(
    *("deepseek_v3", "num_key_value_heads=4", "n_routed_experts=8", "num_experts_per_tok=2"),
    *("n_group=2", "topk_group=1", "first_k_dense_replace=1", "moe_intermediate_size=16"),
    *("q_lora_rank=16", "kv_lora_rank=16", "qk_rope_head_dim=8", "qk_nope_head_dim=8"),
    "v_head_dim=8",
)
