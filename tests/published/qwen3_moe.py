"""Qwen3 with experts, which its published checkpoints hold one by one."""

from functools import partial

from tests.published import SIZES, Case

CONFIG = SIZES | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "mlp_only_layers": [],
}


def mlp(prefix, width, size, random):
    yield f"{prefix}gate_proj.weight", random.matrix(size, width)
    yield f"{prefix}up_proj.weight", random.matrix(size, width)
    yield f"{prefix}down_proj.weight", random.matrix(width, size)


def experts(config, random, stacked):
    width, count, size = (
        config[x] for x in ("hidden_size", "num_experts", "moe_intermediate_size")
    )
    yield "gate.weight", random.matrix(count, width, gain=2)
    if stacked:
        yield "experts.gate_up_proj", random.matrix(count, 2 * size, width)
        yield "experts.down_proj", random.matrix(count, width, size)
    else:
        for index in range(count):
            yield from mlp(f"experts.{index}.", width, size, random)


def tensors(config, random, stacked=False):
    width, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    yield from random.ends(config)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name in ("input", "post_attention"):
            yield f"{layer}.{name}_layernorm.weight", random.norm(width)
        for name, rows in {"q": queries, "k": keys, "v": keys}.items():
            yield f"{layer}.self_attn.{name}_proj.weight", random.matrix(rows, width)
        for name in "qk":
            yield f"{layer}.self_attn.{name}_norm.weight", random.norm(size) + 0.2
        yield f"{layer}.self_attn.o_proj.weight", random.matrix(width, queries)
        if index in config["mlp_only_layers"]:
            yield from mlp(f"{layer}.mlp.", width, config["intermediate_size"], random)
        else:
            yield from ((f"{layer}.mlp.{k}", v) for k, v in experts(config, random, stacked))


MOE = Case("qwen3-moe", CONFIG | {"hidden_size": 32}, tensors)
PUBLISHED_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
UNUSUAL = {
    "norm_topk_prob": False,
    "mlp_only_layers": [0],
    "use_sliding_window": True,
    "sliding_window": 24,
}

CASES = [
    MOE,
    MOE.changed("qwen3-moe-30b-heads", **PUBLISHED_HEADS, num_experts=128, num_experts_per_tok=8),
    Case("qwen3-moe-unusual", CONFIG | UNUSUAL, partial(tensors, stacked=True)),
]
