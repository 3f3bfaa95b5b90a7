"""Granite with experts: alone, beside a shared one, and saved as a hybrid with no Mamba layer."""

from tests.published import SIZES, Case
from tests.tiny import FAMILIES

CONFIG = {key: value for key, value in SIZES.items() if key != "head_dim"} | {
    **FAMILIES["granite"],
    "model_type": "granitemoe",
    "architectures": ["GraniteMoeForCausalLM"],
    "num_hidden_layers": 2,
    "intermediate_size": 32,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
}


def tensors(config, random):
    width, size, count = (
        config[x] for x in ("hidden_size", "intermediate_size", "num_local_experts")
    )
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield from random.ends(config)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name in ("input", "post_attention"):
            yield f"{layer}.{name}_layernorm.weight", random.norm(width)
        for name, rows in {"q": width, "k": keys, "v": keys, "o": width}.items():
            yield f"{layer}.self_attn.{name}_proj.weight", random.matrix(rows, width, gain=1.3)
        experts = f"{layer}.block_sparse_moe"
        yield f"{experts}.router.layer.weight", random.matrix(count, width, gain=2)
        yield f"{experts}.input_linear.weight", random.matrix(count, 2 * size, width)
        yield f"{experts}.output_linear.weight", random.matrix(count, width, size, gain=2)
        if shared := config.get("shared_intermediate_size"):
            yield f"{layer}.shared_mlp.input_linear.weight", random.matrix(2 * shared, width)
            yield f"{layer}.shared_mlp.output_linear.weight", random.matrix(width, shared)


UNUSED_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_n_groups": 1,
    "mamba_expand": 2,
    "mamba_d_conv": 4,
    "mamba_d_state": 16,
}

MOE = Case("granite-moe", CONFIG, tensors)
SHARED = MOE.changed(
    "granite-moe-shared",
    model_type="granitemoeshared",
    architectures=["GraniteMoeSharedForCausalLM"],
    hidden_size=32,
    num_attention_heads=2,
    num_key_value_heads=1,
    shared_intermediate_size=64,
)

CASES = [
    MOE,
    SHARED,
    SHARED.changed(
        "granite-moe-hybrid",
        model_type="granitemoehybrid",
        architectures=["GraniteMoeHybridForCausalLM"],
        layer_types=2 * ["attention"],
        position_embedding_type="rope",
        **UNUSED_MAMBA,
    ),
    MOE.changed(
        "granite-moe-1b-heads",
        num_hidden_layers=1,
        tie_word_embeddings=False,
        hidden_size=1024,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
    ),
]
