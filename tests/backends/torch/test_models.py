"""The backend's logprobs against transformers'."""

from itertools import pairwise

import numpy as np
import pytest

from tests.backends.torch.driver import (
    Chunk,
    distributions,
    needs_gpu,
    open_backend,
    random_tokens,
)
from tests.reference import mean_kl, reference_logprobs
from tests.tiny import FAMILIES, write_checkpoint
from tests.tiny_gguf import convert


def prefill_then_decode(backend, tokens):
    pages = [9, 2, 7, 4]
    cuts = [0, len(tokens) - 1, len(tokens)]
    return np.concatenate(
        [distributions(backend, Chunk(tokens, pages, *cut))[0] for cut in pairwise(cuts)]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches(family, device, tmp_path):
    # The interpreter is slow, so these fit both kinds of layer and a window into a small model.
    small = {"sliding_window": 6, "max_window_layers": 1}
    overrides = {key: value for key, value in small.items() if key in FAMILIES[family]}
    write_checkpoint(tmp_path, family, dtype="float32", num_hidden_layers=2, **overrides)
    tokens = random_tokens(11)
    actual = prefill_then_decode(open_backend(tmp_path, device), tokens)
    np.testing.assert_allclose(actual, reference_logprobs(tmp_path, tokens), atol=2e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_close(dtype, device, tmp_path):
    write_checkpoint(tmp_path, dtype=dtype, num_hidden_layers=1)
    tokens = random_tokens(18)
    actual = prefill_then_decode(open_backend(tmp_path, device), tokens)
    assert mean_kl(reference_logprobs(tmp_path, tokens), actual) < 0.002


def test_a_quantised_file_of_mixed_types_is_expanded(device, tmp_path):
    types = {"blk.0.attn_k.weight": "F16", "blk.0.ffn_up.weight": "F32"}
    contents = convert(write_checkpoint(tmp_path, num_hidden_layers=1))
    file = contents.stored_as(lambda name: types.get(name, "Q8_0")).write(tmp_path / "model.gguf")
    tokens = random_tokens(7)
    actual = prefill_then_decode(open_backend(file, device), tokens)
    assert mean_kl(reference_logprobs(tmp_path, tokens), actual) < 0.01


@pytest.mark.parametrize(
    ("hidden", "heads", "kv_heads", "head_dim"),
    [(48, 3, 1, 80), (48, 2, 2, 256), (48, 24, 1, 16), (256, 2, 1, 16)],
    ids=str,
)
def test_odd_shapes_match(hidden, heads, kv_heads, head_dim, device, tmp_path):
    write_checkpoint(
        tmp_path,
        "qwen3",
        dtype="float32",
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        hidden_size=hidden,
        intermediate_size=80,
        vocab_size=403,
    )
    tokens = random_tokens(7)
    actual = prefill_then_decode(open_backend(tmp_path, device), tokens)
    np.testing.assert_allclose(actual, reference_logprobs(tmp_path, tokens), atol=2e-4)


@pytest.mark.parametrize("window", [None, 24])
def test_a_mixed_batch_matches_at_contexts_that_are_split(window, device, tmp_path):
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1, "sliding_window": window}
    # Heads this wide are read 16 keys at a time, so a short context is several blocks.
    write_checkpoint(tmp_path, "mistral", dtype="float32", head_dim=256, **shape)
    backend = open_backend(tmp_path, device)
    long, short = random_tokens(76, seed=1), random_tokens(9, seed=2)
    long_pages, short_pages = [20, 8, 11, 1, 30], [3]

    steps = [
        distributions(backend, Chunk(long, long_pages, *of_long), Chunk(short, short_pages, *rest))
        for of_long, rest in [((0, 66), (0, 2)), ((66, 75), (2, 7)), ((75, 76), (7, 9))]
    ]

    for tokens, parts in zip([long, short], zip(*steps, strict=True), strict=True):
        expected = reference_logprobs(tmp_path, tokens)
        np.testing.assert_allclose(np.concatenate(parts), expected, atol=2e-4)


def test_sliding_layers_use_their_own_pages_and_never_a_freed_one(device, tmp_path):
    shape = {"num_hidden_layers": 2, "num_key_value_heads": 1, "sliding_window": 3}
    write_checkpoint(tmp_path, "gemma3_text", dtype="float32", **shape)
    backend, tokens = open_backend(tmp_path, device), random_tokens(34)

    # The window of position 18 begins at 16. Page 0 stays NaN, and page 2 is used twice.
    steps = [(0, 18, [2, 1]), (18, 33, [0, 1, 2]), (33, 34, [0, 1, 2])]
    actual = [
        distributions(backend, Chunk(tokens, [5, 4, 3], start, end, window_pages=window_pages))[0]
        for start, end, window_pages in steps
    ]

    expected = reference_logprobs(tmp_path, tokens)
    np.testing.assert_allclose(np.concatenate(actual), expected, atol=2e-4)
    sliding, full = (cache[0, :6, 0, 0, 0].isfinite().tolist() for cache in backend.caches)
    assert sliding == [False, True, True, False, False, False]
    assert full == [False, False, False, True, True, True]


@needs_gpu
@pytest.mark.parametrize(("family", "head_dim"), [("llama", 128), ("gemma3_text", 256)])
def test_every_bucket_matches_at_a_real_width(family, head_dim, tmp_path):
    write_checkpoint(
        tmp_path,
        family,
        num_hidden_layers=2,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=8,
        head_dim=head_dim,
        query_pre_attn_scalar=head_dim,
        max_position_embeddings=4096,
    )
    backend = open_backend(tmp_path, "cuda", max_model_len=4096)
    counts = [1500, 900, 400, 200, 100, 50, 25, 12, 3, 1]
    tokens, pages = random_tokens(sum(counts)), list(range(255, 0, -1))
    expected = reference_logprobs(tmp_path, tokens)

    for count, end in zip(counts, np.cumsum(counts), strict=True):
        (actual,) = distributions(backend, Chunk(tokens, pages, end - count, end))
        assert mean_kl(expected[end - count : end], actual) < 0.002
