"""Qwen4 as it is published, and as its text model alone."""

import numpy as np

from headway.models.families.qwen4 import Qwen4Config
from tests.published import Case, qwen3_5
from tests.published.qwen3_5 import MOE_TEXT, ROPE, VISION

END = 279
"""The token at which n-grams are cut. The shared tests' prompt holds it four times."""
TEXT = MOE_TEXT | {
    "model_type": "qwen4_exp_text",
    "eos_token_id": END,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    # With few heads many scores are exactly 0, and torch breaks their ties in no fixed order.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 60,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 11,
}


def within(prefix, tensors):
    return ((prefix + name, array) for name, array in tensors)


def stream_mix(config, random, injects=True):
    count, rank = config["hc_count"], config["hc_lowrank"]
    width = count * config["hidden_size"]
    yield "hc_norm.weight", random.norm(width) * 2 - 1  # the gates halve it
    yield "input_mix_weight_down.weight", random.matrix(rank, width, gain=count / 2)
    yield "input_mix_weight_up.weight", random.matrix(width, rank)
    if injects:
        yield "block_inject_weight.weight", random.matrix(count, width, gain=count / 2)


def indexer(config, random):
    size = config["indexer_head_dim"]
    rows = (config["indexer_n_heads"] + 1) * size
    yield "index_qk_proj.weight", random.matrix(rows, config["hidden_size"])
    yield "q_layernorm.weight", random.norm(size) - 1
    yield "k_layernorm.weight", random.norm(size) - 1


def ngram_embedding(config, random, index):
    """The hash is Headway's own. tests/models/test_qwen4.py compares it with transformers'."""
    ngrams = Qwen4Config.read(config).describe().layers[index].ngrams
    yield "layer_multipliers", np.int64(ngrams.hash.multipliers)
    yield "ngram_heads_vocab_sizes", np.int64(ngrams.hash.sizes)
    yield "ngram_heads_offsets", np.int64(ngrams.hash.offsets)
    padding = -ngrams.table.rows % config["make_ngram_vocab_size_divisible_by"]
    table = random.normal(ngrams.table.rows + padding, ngrams.table.columns)
    for part, rows in enumerate(np.array_split(table, config["split_ngram_parts"])):
        yield f"ngram_embedding.shard_{part}.weight", rows


def ngram_layer(config, random, index):
    width, size = config["hidden_size"], config.get("ple_embed_dim", config["hidden_size"])
    channels = config["hc_count"] * width
    yield from within("ple_embedding.", ngram_embedding(config, random, index))
    yield "key_proj.weight", random.matrix(channels, size)
    yield "value_proj.weight", random.matrix(width, size)
    for name in ("key", "query", "conv"):
        yield f"norm_{name}.weight", random.norm(channels) - 1
    yield "conv1d.weight", random.matrix(channels, 1, config["ple_conv_kernel_size"])


def layer(config, random, index):
    if index + 1 in config["ple_layer_ids"]:
        yield from within("ple.", ngram_layer(config, random, index))
    if config["layer_types"][index] == "linear_attention":
        yield from within("linear_attn.", qwen3_5.delta_net(config, random))
    else:
        yield from within("self_attn.", qwen3_5.attention(config, random))
        yield from within("self_attn.indexer.", indexer(config, random))
    yield from within("mlp.", qwen3_5.feed_forward(config, random, stacked=True))
    for name in ("attn", "mlp"):
        yield from within(f"{name}_hyper_connection.", stream_mix(config, random))


def text_tensors(config, random, prefix="model."):
    yield from (each for each in random.ends(config, prefix) if each[0] != f"{prefix}norm.weight")
    yield from within(f"{prefix}hyper_connection_mixer.", stream_mix(config, random, injects=False))
    for index in range(config["num_hidden_layers"]):
        yield from within(f"{prefix}layers.{index}.", layer(config, random, index))


def draft_head(config, random):
    width = config["hidden_size"]
    for name, streams in {"embedding": 1, "hidden": config["hc_count"]}.items():
        yield f"fc_{name}.weight", random.matrix(width, width)
        yield f"pre_fc_norm_{name}.weight", random.norm(streams * width) - 1
    yield from within("hyper_connection_mixer.", stream_mix(config, random, injects=False))
    yield from within("layers.0.", layer(config, random, config["num_hidden_layers"] - 1))


def tensors(config, random):
    yield from text_tensors(config, random, "model.language_model.")
    yield "model.visual.merger.norm.weight", random.norm(16)
    yield from within("mtp.", draft_head(config, random))


PUBLISHED = Case(
    "qwen4",
    {
        "model_type": "qwen4_exp",
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "text_config": TEXT,
        "vision_config": VISION | {"model_type": "qwen4_exp"},
        "tie_word_embeddings": False,
    },
    tensors,
)
TWO_LAYERS = qwen3_5.ONE_OF_EACH | {"ple_layer_ids": [1]}
SMALL = PUBLISHED.changed(
    "qwen4-small",
    **qwen3_5.SMALL,
    ple_layer_ids=[1],
    num_experts=3,
    hc_lowrank=8,
)

CASES = [
    PUBLISHED,
    SMALL,
    PUBLISHED.changed(
        "qwen4-published-heads",
        **TWO_LAYERS,
        num_attention_heads=24,
        head_dim=256,
        rope_parameters=ROPE | {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        indexer_n_heads=4,
        indexer_head_dim=128,
        hc_lowrank=320,
        heads_per_ngram=8,
    ),
    Case(
        "qwen4-text-other-options",
        TEXT
        | {
            "architectures": ["Qwen4ExpForCausalLM"],
            "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
            "num_hidden_layers": 3,
            "mtp_num_hidden_layers": 0,
            "eos_token_id": [END, 2],
            "output_gate_type": None,
            "norm_topk_prob": False,
            "hc_count": 3,
            "hc_lowrank": 20,
            "indexer_compress_ratio": 2,
            "ple_layer_ids": [1, 3],
            "ple_embed_dim": 18,
            "ple_conv_kernel_size": 3,
            "ngram_size": 4,
            "seed": 5,
        },
        text_tensors,
    ),
]
