"""What is peculiar to LFM2. The tests of every published case compare it with transformers."""

import pytest

from headway.checkpoints import Checkpoint
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.checkpoints.gguf.header import read_header
from headway.exceptions import CheckpointError
from headway.models.families.lfm2 import Lfm2MoeGguf
from tests.published.lfm2 import LFM2, LFM2_MOE, LFM2_VL


@pytest.mark.parametrize(
    ("case", "fields", "feature"),
    [
        (LFM2, {"conv_bias": True}, "conv_bias=True"),
        (LFM2_MOE, {"conv_L_cache": 17}, "conv_L_cache=17"),
        (LFM2, {"hidden_size": 40, "head_dim": 16}, "hidden_size=40"),
        (LFM2_VL, {"num_experts": 4}, "a language model with experts inside lfm2_vl"),
    ],
)
def test_what_the_blocks_lack_is_left_to_transformers(tmp_path, case, fields, feature):
    assert find_unsupported_feature(case.changed("other", **fields).write(tmp_path)) == feature


def test_an_unknown_kind_of_layer_is_refused(tmp_path):
    case = LFM2.changed("other", layer_types=["conv", "sliding_attention", "conv"])
    with pytest.raises(CheckpointError, match="not one of full_attention, conv"):
        Checkpoint.open(case.write(tmp_path))


@pytest.mark.parametrize("key", ["attention.sliding_window", "expert_gating_func"])
def test_a_gguf_option_that_the_family_lacks_is_refused(key):
    metadata = read_header(LFM2_MOE.gguf).metadata | {f"lfm2moe.{key}": 1}
    with pytest.raises(CheckpointError, match=f"lfm2moe.{key}=1 is not supported"):
        Lfm2MoeGguf.read(metadata).config_fields(LFM2_MOE.config["vocab_size"])
