"""gpt-oss, with its experts in MXFP4 as OpenAI publishes it, and in floats."""

import numpy as np

from tests.published import SIZES, Case

_CONFIG = SIZES | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_local_experts": 6,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "attention_bias": True,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_MXFP4_SPREAD = 2.9
"""The standard deviation of the sixteen values."""


def _experts(config, random, name, outputs, inputs, gain):
    count = config["num_local_experts"]
    yield f"{name}_bias", random.normal(count, outputs, scale=0.5)
    if "quantization_config" not in config:
        yield name, random.matrix(count, outputs, inputs, gain=gain).swapaxes(1, 2).copy()
        return
    blocks = count, outputs, inputs // 32
    exponent = 127 + round(np.log2(gain / inputs**0.5 / _MXFP4_SPREAD))
    yield f"{name}_blocks", random.state.randint(0, 256, (*blocks, 16)).astype(np.uint8)
    yield (
        f"{name}_scales",
        random.state.randint(exponent - 1, exponent + 2, blocks).astype(np.uint8),
    )


def _layer(config, random):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads, experts = config["num_attention_heads"], config["num_local_experts"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    for name, outputs, inputs in [
        ("self_attn.q_proj", queries, hidden),
        ("self_attn.k_proj", keys, hidden),
        ("self_attn.v_proj", keys, hidden),
        ("self_attn.o_proj", hidden, queries),
        ("mlp.router", experts, hidden),
    ]:
        yield f"{name}.weight", random.matrix(outputs, inputs, gain=0.75)
        yield f"{name}.bias", random.normal(outputs, scale=0.3)
    yield "self_attn.sinks", random.normal(heads, scale=2.0) + 3
    yield "input_layernorm.weight", random.norm(hidden)
    yield "post_attention_layernorm.weight", random.norm(hidden)
    # Large enough that many gates and ups reach the limit.
    yield from _experts(config, random, "mlp.experts.gate_up_proj", 2 * inner, hidden, 5.0)
    yield from _experts(config, random, "mlp.experts.down_proj", hidden, inner, 0.1)


def tensors(config, random):
    yield from random.ends(config)
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", x) for name, x in _layer(config, random))


FLOATS = Case("gpt-oss-bf16", _CONFIG, tensors)
MXFP4 = FLOATS.changed("gpt-oss-mxfp4", hidden_size=64, quantization_config=_MXFP4)
_HEADS = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
CASES = [
    FLOATS,
    MXFP4,
    FLOATS.changed("gpt-oss-heads", **_HEADS, num_local_experts=32, sliding_window=128),
]
