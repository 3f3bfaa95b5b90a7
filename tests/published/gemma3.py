"""Gemma 3 with its vision tower. `tests.tiny` has the text model alone."""

from tests.published import SIZES, Case

_CONFIG = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": SIZES
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "sliding_window": 24,
        "query_pre_attn_scalar": SIZES["head_dim"],
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        **dict.fromkeys(["hidden_size", "intermediate_size", "image_size"], 16),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1),
    },
    "mm_tokens_per_image": 1,
}


def tensors(config, random):
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    yield from random.ends(config, "language_model.model.", norm_offset=1, gain=1.5)
    for index in range(config["num_hidden_layers"]):
        layer = f"language_model.model.layers.{index}"
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            yield f"{layer}.{name}_layernorm.weight", random.norm(hidden) - 1
        for name in "qk":
            yield f"{layer}.self_attn.{name}_norm.weight", random.norm(size) - 0.8
        for name, outputs, inputs in [
            ("self_attn.q", queries, hidden),
            ("self_attn.k", keys, hidden),
            ("self_attn.v", keys, hidden),
            ("self_attn.o", hidden, queries),
            ("mlp.gate", inner, hidden),
            ("mlp.up", inner, hidden),
            ("mlp.down", hidden, inner),
        ]:
            yield f"{layer}.{name}_proj.weight", random.matrix(outputs, inputs)
    yield "vision_tower.vision_model.post_layernorm.weight", random.norm(16)
    yield "multi_modal_projector.mm_input_projection_weight", random.matrix(16, hidden)


CASES = [Case("gemma3-vision", _CONFIG, tensors)]
