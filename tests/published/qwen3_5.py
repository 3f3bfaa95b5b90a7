"""Qwen3.5 as it is published, with a vision tower and a draft head, and as its text model alone."""

from dataclasses import replace
from functools import partial

import numpy as np

from tests.published import SIZES, Case
from tests.published.qwen3_moe import experts, mlp

ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [2, 1, 1],
}
TEXT = {key: value for key, value in SIZES.items() if key != "rope_theta"} | {
    "model_type": "qwen3_5_text",
    "intermediate_size": 96,
    "head_dim": 32,
    "attn_output_gate": True,
    "rope_parameters": ROPE,
    "layer_types": 3 * ["linear_attention"] + ["full_attention"],
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mlp_only_layers": [],
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}
MOE_TEXT = {key: value for key, value in TEXT.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}


def delta_net(config, random):
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for name, rows in {"qkv": channels, "z": values, "b": heads, "a": heads}.items():
        yield f"in_proj_{name}.weight", random.matrix(rows, width)
    yield "conv1d.weight", random.matrix(channels, 1, config["linear_conv_kernel_dim"])
    yield "A_log", random.normal(heads) - 2  # some heads remember for dozens of tokens
    yield "dt_bias", random.normal(heads)
    yield "norm.weight", random.norm(config["linear_value_head_dim"])
    yield "out_proj.weight", random.matrix(width, values)


def attention(config, random):
    width, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    for name, rows in {"q": 2 * queries, "k": keys, "v": keys}.items():
        yield f"{name}_proj.weight", random.matrix(rows, width)
    yield "q_norm.weight", random.norm(size) - 0.7
    yield "k_norm.weight", random.norm(size) - 0.7
    yield "o_proj.weight", random.matrix(width, queries, gain=2)


def feed_forward(config, random, stacked):
    width = config["hidden_size"]
    if "num_experts" not in config:
        yield from mlp("", width, config["intermediate_size"], random)
        return
    yield from experts(config, random, stacked)
    yield from mlp("shared_expert.", width, config["shared_expert_intermediate_size"], random)
    yield "shared_expert_gate.weight", random.matrix(1, width)


def layer(prefix, kind, config, random, stacked):
    for name in ("input", "post_attention"):
        yield f"{prefix}{name}_layernorm.weight", random.norm(config["hidden_size"]) - 1
    if kind == "linear_attention":
        yield from ((f"{prefix}linear_attn.{k}", v) for k, v in delta_net(config, random))
    else:
        yield from ((f"{prefix}self_attn.{k}", v) for k, v in attention(config, random))
    yield from ((f"{prefix}mlp.{k}", v) for k, v in feed_forward(config, random, stacked))


def text_tensors(config, random, prefix="model.", stacked=True):
    yield from random.ends(config, prefix, norm_offset=1)
    for index, kind in enumerate(config["layer_types"]):
        yield from layer(f"{prefix}layers.{index}.", kind, config, random, stacked)


def tensors(config, random):
    width = config["hidden_size"]
    yield from text_tensors(config, random, "model.language_model.")
    yield "model.visual.merger.norm.weight", random.norm(16)
    yield "mtp.fc.weight", random.matrix(width, 2 * width)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        yield f"mtp.{name}.weight", random.norm(width) - 1
    yield from layer("mtp.layers.0.", "full_attention", config, random, stacked=False)


def predicting_tensors(config, random):
    """The embedding outweighs the layers, so the last token mostly decides the next. The draft head
    passes that token's embedding on, and so is usually right."""
    found, width = dict(tensors(config, random)), config["hidden_size"]
    found["model.language_model.embed_tokens.weight"] *= 60
    found["mtp.pre_fc_norm_embedding.weight"] *= 0
    found["mtp.fc.weight"] += 30 * np.eye(width, 2 * width)
    found["mtp.norm.weight"] = found["model.language_model.norm.weight"]
    return found.items()


def multimodal(name, architecture, text):
    model_type = text["model_type"].removesuffix("_text")
    outer = {"model_type": model_type, "architectures": [f"{architecture}ForConditionalGeneration"]}
    nested = {"text_config": text, "vision_config": VISION | {"model_type": model_type}}
    return Case(name, outer | nested | {"tie_word_embeddings": False}, tensors)


DENSE = multimodal("qwen3.5", "Qwen3_5", TEXT)
MOE = multimodal("qwen3.5-moe", "Qwen3_5Moe", MOE_TEXT)
PREDICTING = replace(DENSE, name="qwen3.5-predicting", tensors=predicting_tensors)
ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SMALL = ONE_OF_EACH | {"hidden_size": 32, "num_attention_heads": 2, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

CASES = [
    DENSE,
    MOE,
    DENSE.changed("qwen3.5-small-yarn", **SMALL, rope_parameters=ROPE | YARN),
    MOE.changed("qwen3.5-moe-small", **SMALL, num_experts=3),
    DENSE.changed(
        "qwen3.5-27b-heads",
        **ONE_OF_EACH,
        num_attention_heads=24,
        num_key_value_heads=4,
        head_dim=256,
        rope_parameters=ROPE | {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
    ),
    Case(
        "qwen3.5-text",
        TEXT | ONE_OF_EACH | {"architectures": ["Qwen3_5ForCausalLM"]},
        text_tensors,
    ),
    Case(
        "qwen3.5-moe-text-256-experts",
        MOE_TEXT
        | ONE_OF_EACH
        | {"architectures": ["Qwen3_5MoeForCausalLM"]}
        | {"num_experts": 256, "num_experts_per_tok": 8},
        partial(text_tensors, stacked=False),
    ),
]
