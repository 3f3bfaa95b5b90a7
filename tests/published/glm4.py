"""GLM-4.7-Flash, with its draft layer."""

from tests.published import SIZES, Case


def tensors(config, random):
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    yield from random.ends(config)
    for index in range(layers + config["num_nextn_predict_layers"]):
        is_dense = index < config["first_k_dense_replace"]
        layer = [
            ("input_layernorm.weight", random.norm(width)),
            ("post_attention_layernorm.weight", random.norm(width)),
            *attention(config, random),
            *(dense if is_dense else experts)(config, random),
            *(draft_head(config, random) if index >= layers else ()),
        ]
        yield from ((f"model.layers.{index}.{name}", array) for name, array in layer)


def attention(config, random):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, turned, value = (config[f"{name}_head_dim"] for name in ("qk_nope", "qk_rope", "v"))
    yield "self_attn.q_a_proj.weight", random.matrix(q_rank, width)
    yield "self_attn.q_a_layernorm.weight", random.norm(q_rank)
    yield "self_attn.q_b_proj.weight", random.matrix(heads * (plain + turned), q_rank, gain=1.5)
    yield "self_attn.kv_a_proj_with_mqa.weight", random.matrix(kv_rank + turned, width)
    yield "self_attn.kv_a_layernorm.weight", random.norm(kv_rank)
    yield "self_attn.kv_b_proj.weight", random.matrix(heads * (plain + value), kv_rank)
    yield "self_attn.o_proj.weight", random.matrix(width, heads * value)


def dense(config, random, name="mlp", size=None):
    width, size = config["hidden_size"], size or config["intermediate_size"]
    yield f"{name}.gate_proj.weight", random.matrix(size, width)
    yield f"{name}.up_proj.weight", random.matrix(size, width)
    yield f"{name}.down_proj.weight", random.matrix(width, size, gain=0.5)


def experts(config, random):
    count, size = config["n_routed_experts"], config["moe_intermediate_size"]
    yield "mlp.gate.weight", random.matrix(count, config["hidden_size"])
    yield "mlp.gate.e_score_correction_bias", random.normal(count, scale=0.2)
    for index in range(count):
        yield from dense(config, random, f"mlp.experts.{index}", size)
    yield from dense(config, random, "mlp.shared_experts", size * config["n_shared_experts"])


def draft_head(config, random):
    width = config["hidden_size"]
    yield "eh_proj.weight", random.matrix(width, 2 * width)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        yield f"{name}.weight", random.norm(width)
    for name in ("embed_tokens", "shared_head.head"):
        yield f"{name}.weight", random.matrix(config["vocab_size"], width)


CONFIG = {
    **{name: value for name, value in SIZES.items() if name.endswith(("_token_id", "vocab_size"))},
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "partial_rotary_factor": 1.0,
    "rope_scaling": None,
    "rope_theta": 1e6,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}

GLM = Case("glm-4.7-flash", CONFIG, tensors)
CASES = [
    GLM,
    GLM.changed(
        "glm-4.7-flash-published-heads",
        hidden_size=64,
        num_nextn_predict_layers=0,
        num_attention_heads=20,
        num_key_value_heads=20,
        q_lora_rank=96,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        qk_rope_head_dim=64,
        v_head_dim=256,
        n_routed_experts=64,
        num_experts_per_tok=4,
        moe_intermediate_size=32,
    ),
    GLM.changed(
        "glm-4.7-flash-other-routing",
        num_hidden_layers=3,
        first_k_dense_replace=2,
        mlp_layer_types=["dense", "dense", "sparse"],
        n_shared_experts=2,
        norm_topk_prob=False,
        routed_scaling_factor=0.7,
    ),
]
