"""What is peculiar to GLM-4.7-Flash. `test_published.py` compares its logits with transformers."""

import pytest

from headway.checkpoints import Checkpoint
from headway.exceptions import CheckpointError
from headway.models.parsing import NotBuiltIn
from tests import tiny_gguf
from tests.models.test_published import assert_close, reference, run
from tests.published import describe
from tests.published.glm4 import CONFIG, GLM


def test_the_norms_inside_attention_keep_their_own_epsilon(tmp_path):
    folder = GLM.changed("coarse", rms_norm_eps=0.5).write(tmp_path)
    assert_close(reference(folder), run(folder))


def test_a_file_gives_those_norms_its_one_epsilon_as_in_llama_cpp(tmp_path):
    contents = tiny_gguf.read(GLM.gguf).changed({"deepseek2.attention.layer_norm_rms_epsilon": 0.5})
    assert Checkpoint.open(contents.write(tmp_path / "a.gguf")).spec.layers[0].mixer.norm.eps == 0.5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n_group": 4, "topk_group": 2}, "2 of 4 groups"),
        ({"q_lora_rank": None}, "q_lora_rank"),
        ({"qk_rope_head_dim": 16}, "qk_rope_head_dim=16"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank=1024"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
    ],
)
def test_an_option_that_the_blocks_lack_is_left_to_transformers(fields, cause):
    with pytest.raises(NotBuiltIn, match=cause):
        describe(CONFIG | fields)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"expert_group_count": 2}, "1 of 2 groups"),
        ({"expert_gating_func": 1}, "not a sigmoid"),
        ({"attention.q_lora_rank": None}, "q_lora_rank"),
        ({"attention.key_length_mla": None}, "attn_kv_b in one piece"),
        ({"attention.key_length": 96}, "keys and values have the sizes"),
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"attention.sliding_window": 8}, "attention.sliding_window=8"),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 40.0}, "yarn"),
    ],
)
def test_a_file_with_an_option_of_deepseek_is_refused(tmp_path, keys, cause):
    contents = tiny_gguf.read(GLM.gguf).changed({f"deepseek2.{k}": v for k, v in keys.items()})
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.open(contents.write(tmp_path / "a.gguf"))
