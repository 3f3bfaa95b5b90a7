"""LFM2: dense, with experts, and as the language model of LFM2-VL."""

from dataclasses import replace

from tests.published import SIZES, Case


def tensors(config, random, prefix="model."):
    width, vocab_size = config["hidden_size"], config["vocab_size"]
    yield f"{prefix}embed_tokens.weight", random.matrix(vocab_size, width, gain=2.5)
    yield f"{prefix}embedding_norm.weight", random.norm(width)
    if config.get("tie_embedding") is False:
        yield "lm_head.weight", random.matrix(vocab_size, width, gain=2.5)
    for index in range(config["num_hidden_layers"]):
        kinds = config.get("layer_types")
        is_conv = kinds[index] == "conv" if kinds else index not in config["full_attn_idxs"]
        has_experts = index >= config.get("num_dense_layers", index + 1)
        layer = [
            ("operator_norm.weight", random.norm(width)),
            ("ffn_norm.weight", random.norm(width)),
            *(convolution if is_conv else attention)(config, random),
            *(experts if has_experts else dense)(config, random),
        ]
        yield from ((f"{prefix}layers.{index}.{name}", array) for name, array in layer)


def convolution(config, random):
    width = config["hidden_size"]
    yield "conv.in_proj.weight", random.matrix(3 * width, width)
    yield "conv.conv.weight", random.matrix(width, 1, config["conv_L_cache"])
    yield "conv.out_proj.weight", random.matrix(width, width, gain=0.5)


def attention(config, random):
    width = config["hidden_size"]
    head_dim = width // config["num_attention_heads"]
    keys = config["num_key_value_heads"] * head_dim
    for name, rows in {"q": width, "k": keys, "v": keys, "out": width}.items():
        yield f"self_attn.{name}_proj.weight", random.matrix(rows, width)
    yield "self_attn.q_layernorm.weight", random.norm(head_dim)
    yield "self_attn.k_layernorm.weight", random.norm(head_dim)


def dense(config, random, name="feed_forward", size=None):
    width = config["hidden_size"]
    size = size or (DENSE_SIZE if "block_ff_dim" in config else config["intermediate_size"])
    yield f"{name}.w1.weight", random.matrix(size, width)
    yield f"{name}.w3.weight", random.matrix(size, width)
    yield f"{name}.w2.weight", random.matrix(width, size)


def experts(config, random):
    count, size = config["num_experts"], config["moe_intermediate_size"]
    yield "feed_forward.gate.weight", random.matrix(count, config["hidden_size"])
    if config["use_expert_bias"]:
        yield "feed_forward.expert_bias", random.normal(count, scale=0.2)
    for index in range(count):
        yield from dense(config, random, f"feed_forward.experts.{index}", size)


def with_vision(config, random):
    yield from tensors(config, random, "model.language_model.")
    yield "model.vision_tower.vision_model.post_layernorm.weight", random.norm(16)
    yield "model.multi_modal_projector.linear_1.weight", random.matrix(16, 64)


DENSE_SIZE = 64
"""What each case's `block_ff_dim` comes to, once it is adjusted."""

COMMON = {
    **{name: value for name, value in SIZES.items() if name.endswith(("_token_id", "vocab_size"))},
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "norm_eps": 1e-3,
    "conv_L_cache": 3,
    "conv_bias": False,
}
DENSE = COMMON | {
    "model_type": "lfm2",
    "architectures": ["Lfm2ForCausalLM"],
    "block_ff_dim": 60,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.25,
    "block_multiple_of": 16,
}
LAYERS = {
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
}
EXPERTS = {
    **COMMON,
    **LAYERS,
    "model_type": "lfm2_moe",
    "architectures": ["Lfm2MoeForCausalLM"],
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}

LFM2 = Case("lfm2", DENSE | LAYERS | {"hidden_size": 32, "num_attention_heads": 2}, tensors)
LFM2_MOE = Case("lfm2-moe", EXPERTS, tensors)
LFM2_VL = Case(
    "lfm2-vl",
    {
        "model_type": "lfm2_vl",
        "architectures": ["Lfm2VlForConditionalGeneration"],
        "text_config": DENSE | LAYERS,
        "vision_config": VISION | {"num_attention_heads": 1},
        "projector_hidden_size": 16,
    },
    with_vision,
)
CASES = [
    LFM2,
    LFM2_MOE,
    LFM2_VL,
    Case(
        "lfm2-first-release",
        DENSE | {"full_attn_idxs": [2], "intermediate_size": 8192, "tie_embedding": False},
        tensors,
    ),
    LFM2.changed(
        "lfm2-published-heads",
        hidden_size=1024,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_hidden_layers=2,
        layer_types=["conv", "full_attention"],
        block_ff_dim=DENSE_SIZE,
        block_auto_adjust_ff_dim=False,
    ),
    # With seed 0, two experts' scores differ by 1e-5 at one token. Sixteen bits cannot rank them.
    replace(LFM2_MOE, seed=1).changed(
        "lfm2-moe-other-routing",
        num_experts=32,
        num_experts_per_tok=4,
        use_expert_bias=False,
        norm_topk_prob=False,
        routed_scaling_factor=0.6,
        conv_L_cache=4,
    ),
]
