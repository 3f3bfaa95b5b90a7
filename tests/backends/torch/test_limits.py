"""Memory, devices and the sizes of steps."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headway.backends.interface import BackendOptions
from headway.backends.torch.backend import count_pages
from headway.backends.torch.device import open_device
from headway.backends.torch.inputs import Bucket
from headway.exceptions import EngineError, OutOfMemoryError
from tests.backends.torch.driver import open_backend
from tests.tiny import write_checkpoint
from tests.tiny_gguf import convert

ONE_LINE = r"\A[^\n]*{}[^\n]*\Z".format


def options(kv_cache_memory=None):
    return BackendOptions(160, 4, kv_cache_memory, num_tokens=10)


def test_the_default_cache_holds_every_sequence_twice():
    assert count_pages(1000, 10**12, options()) == 2 * 4 * 10


def test_the_default_cache_leaves_some_memory_free():
    assert count_pages(1000, 20_000, options()) == 17


def test_a_given_size_is_used():
    assert count_pages(1000, 10**12, options(500_999)) == 500


@pytest.mark.parametrize(("free", "asked"), [(999, None), (-5, None), (5000, 999), (5000, 6000)])
def test_a_cache_that_cannot_be_had_is_refused(free, asked):
    with pytest.raises(OutOfMemoryError, match=ONE_LINE("(KV cache|kv_cache_memory)")):
        count_pages(1000, free, options(asked))


def test_a_model_that_does_not_fit_is_refused(tiny_model, device):
    full = patch("torch.stack", side_effect=torch.OutOfMemoryError("several\nlines"))
    with full, pytest.raises(OutOfMemoryError, match=ONE_LINE("too little for the model")):
        open_backend(tiny_model, device)


def test_a_quantised_file_that_does_not_fit_is_said_to_grow(tiny_model, tmp_path, device):
    file = convert(tiny_model).stored_as("Q4_0").write(tmp_path / "model.gguf")
    full = patch("torch.stack", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(OutOfMemoryError, match="expands to 16 bits"):
        open_backend(file, device)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:999", "mps", "cuda\n"])
def test_a_bad_device_is_refused(name):
    with pytest.raises(EngineError, match=ONE_LINE("device")):
        open_device(name)


@pytest.mark.parametrize(("length", "sequences", "rows"), [(2, 1, 4), (16, 3000, 3000)])
def test_a_step_has_a_row_for_every_sequence(length, sequences, rows, tiny_model, device):
    backend = open_backend(tiny_model, device, max_model_len=length, max_num_seqs=sequences)
    assert backend.capacity.max_step_rows == rows


def test_a_sliding_layer_has_a_smaller_cache_and_the_budget_holds(tmp_path, device):
    shape = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "max_position_embeddings": 2**15}
    write_checkpoint(tmp_path, "gemma3_text", **shape)
    budget = 32 << 20
    limits = {"max_model_len": 2**15, "max_num_seqs": 2, "kv_cache_memory": budget}
    *sliding, full = (cache.nbytes for cache in open_backend(tmp_path, device, **limits).caches)
    assert max(sliding) < full / 2
    assert 0.99 * budget < sum(sliding) + full <= budget


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(1, 16), st.integers(0, 5))
def test_a_bucket_has_tiles_for_any_batch_that_fits(counts, tile_rows, spare):
    bucket = Bucket(sum(counts) + spare, len(counts) + spare, tile_rows)
    assert sum(-(-count // tile_rows) for count in counts) <= bucket.tiles
