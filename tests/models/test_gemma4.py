"""What is peculiar to Gemma 4. `test_published.py` compares its shapes with transformers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from headway.backends.cpu import _kernels
from headway.checkpoints import Checkpoint
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.exceptions import CheckpointError
from tests import tiny_gguf
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import PAGES, TOKENS, logits
from tests.models.test_published import assert_close, reference, run
from tests.published import describe
from tests.published.gemma4 import A4B, E2B, FULL, SLIDING
from tests.reference import kl_by_position


@cache
def with_large_activations(case):
    """Trained norms have weights in the hundreds, and a residual stream that reaches 500,000."""
    before = "input_layernorm.weight", "pre_feedforward_layernorm.weight"
    after = "post_attention_layernorm.weight", "post_feedforward_layernorm.weight"

    def tensors(config, random):
        for name, array in case.tensors(config, random):
            gain = 1.0
            if name.endswith(before):
                gain = np.where(np.arange(len(array)) % 16, 100, 500)
            elif name.endswith(after):
                gain = 2e4
            elif name.endswith(("v_proj.weight", "up_proj.weight", "experts.down_proj")):
                gain = 1e3
            yield name, array * gain

    return replace(case, name=f"{case}-large", tensors=tensors)


@pytest.mark.parametrize("case", [E2B, A4B], ids=str)
@pytest.mark.parametrize("variant", _kernels.variants())
def test_activations_may_lie_beyond_the_range_of_float16(published, case, variant):
    def lost_in_int8(folder):
        backend = open_backend(Checkpoint.open(folder).as_int8(), variant)
        return np.median(kl_by_position(reference(folder), logits(backend, (TOKENS, 0, PAGES))))

    large = published(with_large_activations(case))
    assert_close(reference(large), run(large, variant), rounds_activations="BF16" in variant)
    assert lost_in_int8(large) < 3 * lost_in_int8(published(case))


def test_a_model_without_per_layer_embeddings_may_give_them_no_rows(published, tmp_path):
    folder = A4B.changed("other", vocab_size_per_layer_input=0).write(tmp_path)
    assert Checkpoint.open(folder).spec == Checkpoint.open(published(A4B)).spec


@pytest.mark.parametrize("case", [E2B, A4B], ids=str)
def test_a_converted_file_describes_the_same_model(published, case):
    assert Checkpoint.open(case.gguf).spec == Checkpoint.open(published(case)).spec


@pytest.mark.parametrize(
    ("changes", "feature"),
    [
        ({"attention_bias": True}, "attention_bias=True"),
        ({"layer_types": [FULL, FULL, SLIDING]}, "a window in the last layer"),
        (
            {"per_layer_config": {"1": {"sliding_window": 8}}},
            "'sliding_window' in per_layer_config",
        ),
        ({"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input=8"),
    ],
)
def test_other_options_are_left_to_transformers(tmp_path, changes, feature):
    assert find_unsupported_feature(A4B.changed("other", **changes).write(tmp_path)) == feature


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"num_kv_shared_layers": 3}, "layer 2 is to share keys and values"),
        ({"per_layer_config": {"3": {"head_dim": 64}}}, "layer 3 is to share keys and values"),
        ({"per_layer_config": {"2": {"head_dim": 0}}}, "head_dim in per_layer_config is 0"),
        ({"enable_moe_block": True}, "lacks num_experts"),
        ({"vocab_size_per_layer_input": 400}, "vocab_size_per_layer_input=400 with 416 tokens"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "one set of RoPE settings"),
    ],
)
def test_a_config_that_cannot_run_is_refused(changes, cause):
    config = E2B.changed("faulty", **changes).config
    with pytest.raises(CheckpointError, match=cause):
        describe(config)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({}, {"rope_freqs.weight": None}, "no tensor rope_freqs.weight"),
        ({}, {"per_layer_token_embd.weight": None}, "no tensor per_layer_token_embd.weight"),
        ({}, {"blk.0.ffn_down.scale": np.ones(1, np.float32)}, "the tensor 'blk.0.ffn_down.scale'"),
        ({"gemma4.rope.dimension_count_swa": 8}, {}, "rope.dimension_count_swa=8 with keys of 16"),
    ],
)
def test_a_file_that_would_run_wrongly_is_refused(tmp_path, metadata, tensors, cause):
    file = tiny_gguf.read(E2B.gguf).changed(metadata, tensors).write(tmp_path / "a.gguf")
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.open(file)
