"""Every case in `tests.published`, on the C kernels, against transformers."""

import re
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headway.backends.cpu import _kernels
from headway.checkpoints import Checkpoint
from headway.checkpoints.gguf.header import read_header
from headway.checkpoints.quantised import floats
from headway.checkpoints.tensors import MatrixStack
from headway.exceptions import CheckpointError
from headway.models.blocks.basic import TableShape
from headway.models.families import find_family
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import PAGES, TOKENS, logits
from tests.published import all_cases, describe, distinct_cases
from tests.reference import kl_by_position, reference_logprobs, reference_model

every_case = pytest.mark.parametrize("case", all_cases(), ids=str)
every_file = pytest.mark.parametrize("case", [x for x in all_cases() if x.gguf.exists()], ids=str)
EXACT = next(variant for variant in _kernels.variants() if "BF16" not in variant)
"""The fastest build that does not round activations to bfloat16."""


@cache
def reference(folder):
    return reference_logprobs(folder, TOKENS)


def run(model, variant=EXACT):
    backend = open_backend(model, variant)
    return logits(backend, (TOKENS, 0, PAGES), vocab_size=Checkpoint.open(model).vocab_size)


def assert_close(expected, actual, *, rounds_activations=False):
    """Where two experts nearly tie, any rounding may choose the other one. So most positions must
    be as close as the float16 cache allows, and a few may be further off."""
    apart = kl_by_position(expected, actual)
    if rounds_activations:
        assert np.median(apart) < 0.005
        assert apart.mean() < 0.05
    else:
        assert np.quantile(apart, 0.9) < 1e-5
        assert apart.mean() < 0.001


@every_case
@pytest.mark.parametrize("variant", _kernels.variants())
def test_a_checkpoint_gives_the_logits_of_transformers(published, case, variant):
    folder = published(case)
    rounds = "BF16" in variant or "quantization_config" in case.config
    assert_close(reference(folder), run(folder, variant), rounds_activations=rounds)


@every_file
def test_a_file_from_the_converter_gives_the_logits_of_its_checkpoint(published, case):
    rounds = "quantization_config" in case.config
    assert_close(reference(published(case)), run(case.gguf), rounds_activations=rounds)


@every_file
def test_no_architecture_ignores_a_key_that_others_run(case, monkeypatch):
    header, spec = read_header(case.gguf), Checkpoint.open(case.gguf).spec
    prefix, layers = f"{header.metadata['general.architecture']}.attention.", len(spec.layers)
    pattern = header.metadata.get(f"{prefix}sliding_window_pattern", 0)
    for keys in (
        {"scale": 0.3},
        {"rope_pattern": [False] * layers},
        {"sliding_window": 3, "sliding_window_pattern": pattern},
    ):
        metadata = header.metadata | {prefix + key: value for key, value in keys.items()}
        changed = Mock(return_value=replace(header, metadata=metadata))
        monkeypatch.setattr("headway.checkpoints.gguf.model.read_header", changed)
        with suppress(CheckpointError):
            assert Checkpoint.open(case.gguf).spec != spec, keys


def test_every_kept_file_has_a_case():
    files = {case.gguf for case in all_cases()}
    assert set(next(iter(files)).parent.glob("*.gguf")) <= files


@every_case
@pytest.mark.parametrize("original_names", [True, False])
def test_a_checkpoint_saved_again_by_transformers_gives_the_same(
    published, tmp_path, case, original_names
):
    folder = published(case)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    reference_model(folder).save_pretrained(tmp_path, save_original_format=original_names)
    assert_close(reference(folder), run(tmp_path))


@pytest.mark.parametrize("case", distinct_cases(), ids=str)
def test_a_checkpoint_may_mix_types_of_floats(published, tmp_path, case):
    """As a fine-tune does that trained some of its matrices in float32."""
    folder = published(case)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name, array in tensors.items():
        if array.dtype.kind not in "iu" and re.search(r"embed_tokens|(k|up|qkv)(_proj)?\.w", name):
            tensors[name] = array.astype(np.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    rounds = "quantization_config" in case.config
    assert_close(reference(folder), run(tmp_path), rounds_activations=rounds)


TEXT_CONFIGS = {case.text_config["model_type"]: case.text_config for case in all_cases()}
NO_USABLE_DEFAULT = {
    "granitemoehybrid": {"layer_types": 32 * ["attention"]},
    "lfm2_moe": {"layer_types": 16 * ["conv", "full_attention"]},
    "qwen4_exp_text": {"indexer_head_dim": 256},
}


@pytest.mark.parametrize("model_type", TEXT_CONFIGS)
def test_fields_that_are_left_out_have_the_defaults_of_transformers(model_type):
    from transformers import AutoConfig

    fields = find_family(model_type).config.model_fields
    required = [name for name, field in fields.items() if field.is_required()]
    defaults = AutoConfig.for_model(model_type).to_dict()
    stated = {name: defaults.get(name) or TEXT_CONFIGS[model_type][name] for name in required}
    stated |= NO_USABLE_DEFAULT.get(model_type, {})
    assert describe(stated) == describe(AutoConfig.for_model(**stated).to_dict())


def arrays(tensor):
    return list(tensor) if isinstance(tensor, MatrixStack) else [tensor]


@every_case
def test_a_stage_reads_and_counts_what_its_blocks_list(published, tmp_path, case):
    whole = Checkpoint.open(published(case))
    last = len(whole.spec.layers) - 1
    stage = Checkpoint.open(case.write(tmp_path, shards=3), range(last, last + 1)).weights
    shapes = whole.spec.layers[last].tensors(whole.spec.hidden_size)
    names = [name for name, shape in shapes.items() if not isinstance(shape, TableShape)]

    tensors, expected = stage.layer(0), whole.weights.layer(last)

    assert [tensors[name].shape for name in names] == [shapes[name] for name in names]
    for name in names:
        pairs = zip(arrays(tensors[name]), arrays(expected[name]), strict=True)
        assert all(np.array_equal(floats(first), floats(second)) for first, second in pairs)
    assert stage.layer_nbytes == whole.weights.layer_nbytes
    if not stage.is_quantised:
        read = sum(array.nbytes for name in names for array in arrays(tensors[name]))
        assert stage.layer_nbytes[last] == read
