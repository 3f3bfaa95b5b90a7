"""What is peculiar to Qwen4. tests/models/test_published.py compares it with transformers."""

import json
import shutil

import pytest

from headway.checkpoints import Checkpoint
from headway.exceptions import CheckpointError
from headway.models.parsing import NotBuiltIn
from tests import tiny_gguf
from tests.published import describe
from tests.published.qwen4 import END, PUBLISHED, SMALL


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 248_320, "ngram_vocab_size_base": 20_000_000, "heads_per_ngram": 8},
        {"ple_layer_ids": [1, 2], "seed": 5, "ngram_size": 5, "ngram_vocab_size_base": 61},
    ],
    ids=["published", "second layer"],
)
def test_the_hash_equals_that_of_transformers(changes):
    import torch
    from transformers import Qwen4ExpTextConfig
    from transformers.models.qwen4_exp import modeling_qwen4_exp as reference

    case = PUBLISHED.changed("", **changes)
    config = Qwen4ExpTextConfig(**case.text_config)
    order = config.ple_layer_ids.index(2)
    with torch.device("meta"):  # the table would not fit in memory
        made = reference.Qwen4ExpTextNGramEmbedding(config, 64, 1, order)
    inputs = config.vocab_size, config.ngram_size, order, config.seed
    multipliers = reference._build_layer_multipliers(*inputs).tolist()

    hash = describe(case.config | {"eos_token_id": END + 1}).layers[1].ngrams.hash

    assert list(hash.sizes) == made.head_vocab_sizes
    assert list(hash.offsets) == made.head_offsets
    assert list(hash.multipliers) == multipliers
    assert hash.end_token == END


@pytest.mark.parametrize("name", ["qwen_sparse_attention", "indexed_attention"])
def test_layers_with_attention_may_have_any_name_that_transformers_has_saved(name):
    kinds = [x.replace("full_attention", name) for x in PUBLISHED.text_config["layer_types"]]
    assert name in kinds
    assert describe(PUBLISHED.changed("", layer_types=kinds).config) == describe(PUBLISHED.config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "layer_multipliers does not hold"),
        ({"ngram_vocab_size_base": 30}, "ngram_heads_offsets does not hold"),
    ],
)
def test_a_config_that_would_hash_otherwise_is_refused(published, tmp_path, changes, cause):
    shutil.copytree(published(PUBLISHED), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED.changed("", **changes).config))
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"hidden_size": 48}, NotBuiltIn, "hidden_size=48"),
        ({"hc_count": 17}, NotBuiltIn, "hc_count=17"),
        ({"ple_conv_kernel_size": 1}, NotBuiltIn, "ple_conv_kernel_size=1"),
        ({"indexer_compress_ratio": 3}, NotBuiltIn, "indexer_compress_ratio=3"),
        ({"indexer_head_dim": 24}, NotBuiltIn, "indexer_head_dim=24"),
        ({"indexer_kv_heads": 2}, CheckpointError, "indexer_kv_heads"),
        ({"ple_layer_ids": [4]}, CheckpointError, "layer 4 is to have n-gram"),
        ({"ple_layer_ids": [5]}, CheckpointError, "layer 5 is to have n-gram"),
        ({"ple_embed_dim": 66}, CheckpointError, "ple_embed_dim"),
        ({"eos_token_id": None}, CheckpointError, "lacks eos_token_id"),
    ],
)
def test_what_the_blocks_cannot_run_is_refused(changes, error, cause):
    with pytest.raises(error, match=cause):
        describe(PUBLISHED.changed("", **changes).config)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("attention.compress_ratios", [0, 0], "convert the model again"),
        ("ple.layers", [0, 1], "2 layers share one n-gram table"),
        ("ple.layers", [1], "layer 2 is to have n-gram"),
        ("ple.head_offsets", [0, 61], "missing or disagree"),
        ("ple.eos_token_id", None, "missing or disagree"),
        ("ple.head_offsets", [0, 61, 128, 9000], "fewer than"),
        ("ple.head_vocab_sizes", [61, 0, 71, 73], "head_vocab_sizes"),
    ],
)
def test_a_file_with_wrong_keys_is_refused(tmp_path, key, value, cause):
    keys = {"ple.layer_multipliers": [3, 5, 7], key: value}  # the writer takes only 32 bits
    contents = tiny_gguf.read(SMALL.gguf).changed({f"qwen4exp.{k}": v for k, v in keys.items()})
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.open(contents.write(tmp_path / "a.gguf"))
