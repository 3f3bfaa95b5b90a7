"""What is peculiar to Qwen3.5's configs. `test_published` checks its logits."""

from dataclasses import replace

import numpy as np
import pytest

from headway.checkpoints import Checkpoint
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.exceptions import CheckpointError
from headway.models.families import find_family
from headway.models.families.qwen3_5 import Qwen35Gguf
from tests.models.test_published import run
from tests.published import qwen3_5
from tests.tiny import update_json


def write(folder, case, **fields):
    """Changes the config, but not the tensors."""
    update_json(case.write(folder) / "config.json", **case.changed("", **fields).config)
    return folder


def test_what_a_config_leaves_out_is_as_transformers_assumes(tmp_path, published):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    write(tmp_path, qwen3_5.DENSE, layer_types=None, rope_parameters=rope, output_gate_type="swish")
    assert Checkpoint.open(tmp_path).spec == Checkpoint.open(published(qwen3_5.DENSE)).spec


@pytest.mark.parametrize(
    ("text", "vision"),
    [
        ("model." + 3 * "language_model.", "model.language_model.visual."),
        ("model.language_model.", "visual."),
    ],
)
def test_a_fine_tune_may_have_other_prefixes(tmp_path, published, text, vision):
    def tensors(config, random):
        for name, array in qwen3_5.tensors(config, random):
            name = name.replace("model.language_model.", text)
            yield name.replace("model.visual.", vision), array

    folder = replace(qwen3_5.DENSE, tensors=tensors).write(tmp_path)
    np.testing.assert_array_equal(run(folder), run(published(qwen3_5.DENSE)))


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"linear_key_head_dim": 24}, "linear_key_head_dim=24"),
        ({"linear_num_value_heads": 512}, "linear_num_value_heads=512"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim=1"),
        ({"hidden_act": "gelu_new"}, "the activation 'gelu_new' in DeltaNet"),
        ({"num_experts": 5000}, "a choice of 2 in 5000 experts"),
        ({"attention_bias": True}, "attention_bias=True"),
    ],
)
def test_what_the_kernels_lack_is_left_to_transformers(tmp_path, fields, feature):
    assert find_unsupported_feature(write(tmp_path, qwen3_5.MOE, **fields)) == feature


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ({"ssm.tiled_heads": True}, "ssm.tiled_heads"),
        ({"layer_types": 4 * ["sliding_attention"]}, "'sliding_attention' is not one of"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "RoPE on 3 of 32 dimensions"),
        ({"num_experts_per_tok": 7}, "7 experts, but the model has 6"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, fields, cause):
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.open(write(tmp_path, qwen3_5.MOE, **fields))


def test_the_keys_of_a_published_file_describe_its_checkpoint():
    """Qwen3.6-27B's, from before the converter listed the recurrent layers."""
    keys = {
        "block_count": 65,
        "nextn_predict_layers": 1,
        "context_length": 262144,
        "embedding_length": 5120,
        "feed_forward_length": 17408,
        "attention.head_count": 24,
        "attention.head_count_kv": 4,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.dimension_count": 64,
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 6144,
        "full_attention_interval": 4,
    }
    stated = Qwen35Gguf.read({f"qwen35.{key}": value for key, value in keys.items()})
    fields = stated.config_fields(248320) | {"model_type": "qwen3_5_text"}

    layers = find_family("qwen3_5_text").config.model_validate(fields).describe().layers

    assert [type(x.mixer).__name__ for x in layers] == 16 * (3 * ["DeltaRule"] + ["Attention"])
    assert (layers[0].mixer.channels, layers[0].mixer.value_dim) == (10240, 128)
    assert len(layers[3].mixer.rope.frequencies) == 32
