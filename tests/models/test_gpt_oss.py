"""What is peculiar to gpt-oss. `test_published.py` compares its logits with transformers."""

import numpy as np
import pytest

from headway.checkpoints import Checkpoint
from headway.checkpoints.quantised import floats
from tests import tiny_gguf
from tests.published.gpt_oss import MXFP4
from tests.reference import reference_model


def test_mxfp4_experts_have_exactly_the_values_of_transformers(published):
    """The kernels round these matrices' inputs, so a comparison of logits cannot be as strict."""
    experts = reference_model(published(MXFP4)).model.layers[1].mlp.experts
    gate_up, down = experts.gate_up_proj.numpy(), experts.down_proj.numpy()
    expected = {"gate": gate_up[..., ::2], "up": gate_up[..., 1::2], "down": down}
    for model in (published(MXFP4), MXFP4.gguf):
        tensors = Checkpoint.open(model).weights.layer(1)
        for name, transposed in expected.items():
            stack = list(map(floats, tensors[f"ffn.experts.{name}.weight"]))
            np.testing.assert_array_equal(stack, transposed.swapaxes(1, 2))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_file_with_or_without_the_keys_of_yarn_describes_the_same_model(
    published, tmp_path, is_old
):
    keys = [f"gpt-oss.rope.scaling.yarn_{x}" for x in ("truncate", "beta_fast", "beta_slow")]
    contents = tiny_gguf.read(MXFP4.gguf).changed(dict.fromkeys(keys) if is_old else {})
    spec = Checkpoint.open(contents.write(tmp_path / "a.gguf")).spec
    assert spec == Checkpoint.open(published(MXFP4)).spec
