"""Gemma 4 in each of its shapes, as Google publishes it and as transformers saves it."""

from tests.published import SIZES, Case

SLIDING, FULL = "sliding_attention", "full_attention"
_TEXT = SIZES | {
    "model_type": "gemma4_text",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 24,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 9.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 3000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    },
}
_SHARED = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "use_bidirectional_attention": None,
    "hidden_size_per_layer_input": 16,
}
_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
_TOWERS = {
    "gemma4": [
        "vision_tower.patch_embedder.input_proj",
        "audio_tower.output_proj",
        "embed_vision.embedding_projection",
        "embed_audio.embedding_projection",
    ],
    "gemma4_unified": ["vision_embedder.patch_dense", "embed_vision.embedding_projection"],
}


def _attention(config, random, index, *, is_shared):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size, kv_heads = config["head_dim"], config["num_key_value_heads"]
    is_full = config["layer_types"][index] == FULL
    if "per_layer_config" in config:
        stated = config["per_layer_config"].get(str(index), {})
        size, kv_heads = stated.get("head_dim", size), stated.get("num_key_value_heads", kv_heads)
    elif is_full:
        size, kv_heads = config["global_head_dim"], config["num_global_key_value_heads"] or kv_heads
    yield "q_proj.weight", random.matrix(heads * size, hidden)
    yield "q_norm.weight", random.norm(size)
    yield "o_proj.weight", random.matrix(hidden, heads * size)
    if not is_shared:
        yield "k_proj.weight", random.matrix(kv_heads * size, hidden)
        yield "k_norm.weight", random.norm(size) * 1.5 / size**0.5  # attention has no other scale
        if not (is_full and config["attention_k_eq_v"]):
            yield "v_proj.weight", random.matrix(kv_heads * size, hidden, gain=3.0)


def _feed_forward(config, random, *, is_late):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    inner *= 2 if is_late and config.get("use_double_wide_mlp") else 1
    yield "mlp.gate_proj.weight", random.matrix(inner, hidden)
    yield "mlp.up_proj.weight", random.matrix(inner, hidden)
    yield "mlp.down_proj.weight", random.matrix(hidden, inner)
    if config.get("enable_moe_block"):
        count, inner = config["num_experts"], config["moe_intermediate_size"]
        yield "router.proj.weight", random.matrix(count, hidden, gain=2.0)
        yield "router.scale", random.norm(hidden) * hidden**0.5
        yield "router.per_expert_scale", random.norm(count)
        yield "experts.gate_up_proj", random.matrix(count, 2 * inner, hidden)
        yield "experts.down_proj", random.matrix(count, hidden, inner)
        for side, number in [("post", 1), ("pre", 2), ("post", 2)]:
            yield f"{side}_feedforward_layernorm_{number}.weight", random.norm(hidden)


def text_model(config, random, prefix="model.", *, has_unread_kv=False):
    """Google's files hold keys' and values' weights even for the layers that never read them."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    yield from random.ends(config, prefix, gain=2.0)
    if size := config["hidden_size_per_layer_input"]:
        table = random.matrix(config["vocab_size_per_layer_input"], layers * size, gain=layers**0.5)
        yield f"{prefix}embed_tokens_per_layer.weight", table
        yield f"{prefix}per_layer_model_projection.weight", random.matrix(layers * size, hidden)
        yield f"{prefix}per_layer_projection_norm.weight", random.norm(size)
    for index in range(layers):
        is_late = index >= layers - config["num_kv_shared_layers"]
        attention = _attention(config, random, index, is_shared=is_late and not has_unread_kv)
        layer = {f"self_attn.{name}": array for name, array in attention}
        layer |= _feed_forward(config, random, is_late=is_late)
        # Branches outweigh the embedding, or the tied head would only repeat the last token.
        for before, after in [("input", "post_attention"), ("pre_feedforward", "post_feedforward")]:
            layer[f"{before}_layernorm.weight"] = random.norm(hidden)
            layer[f"{after}_layernorm.weight"] = random.norm(hidden) * 3
        layer["layer_scalar"] = random.norm(1) * 0.8
        if size:
            layer["per_layer_input_gate.weight"] = random.matrix(size, hidden, gain=0.3)
            layer["per_layer_projection.weight"] = random.matrix(hidden, size)
            layer["post_per_layer_input_norm.weight"] = random.norm(hidden)
        yield from ((f"{prefix}layers.{index}.{name}", array) for name, array in layer.items())


def _multimodal(name, text, model_type="gemma4", architecture="Gemma4ForConditionalGeneration"):
    def tensors(config, random):
        yield from text_model(config, random, "model.language_model.", has_unread_kv=True)
        for tower in _TOWERS[model_type]:
            yield f"model.{tower}.weight", random.matrix(8, 8)

    outer = {"model_type": model_type, "architectures": [architecture], "tie_word_embeddings": True}
    return Case(name, outer | {"text_config": text | {"model_type": f"{model_type}_text"}}, tensors)


def _text_only(name, text, model_type="gemma4_text", architecture="Gemma4ForCausalLM"):
    """transformers states the sizes of the heads layer by layer."""
    text = dict(text)
    sizes = {"head_dim": text.pop("global_head_dim")}
    if kv_heads := text.pop("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = kv_heads
    layers = {str(i): sizes for i, kind in enumerate(text["layer_types"]) if kind == FULL}
    text |= {"model_type": model_type, "architectures": [architecture], "per_layer_config": layers}
    return Case(name, text, text_model)


def _heads(heads, kv_heads, global_kv_heads):
    return {
        "head_dim": 256,
        "global_head_dim": 512,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": global_kv_heads,
    }


_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
_FOUR_SHARED = {
    "num_hidden_layers": 7,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL, FULL],
    "num_kv_shared_layers": 4,
}
_UNIFIED = "gemma4_unified", "Gemma4UnifiedForConditionalGeneration"
_UNIFIED_TEXT = "gemma4_unified_text", "Gemma4UnifiedForCausalLM"

E2B = _multimodal("gemma4-e2b", _TEXT | _SHARED | {"use_double_wide_mlp": True})
A4B = _multimodal("gemma4-26b-a4b", _TEXT | _EXPERTS)
CASES = [
    E2B,
    A4B,
    _text_only("gemma4-e4b-heads", _TEXT | _SHARED | _FOUR_SHARED | _heads(8, 2, None)),
    _multimodal("gemma4-12b-heads", _TEXT | _TWO_LAYERS | _heads(16, 8, 1), *_UNIFIED),
    _text_only("gemma4-12b-text", _TEXT, *_UNIFIED_TEXT),
    _multimodal("gemma4-31b-heads", _TEXT | _TWO_LAYERS | _heads(32, 16, 4)),
]
