"""The sampling kernel and the penalties against a plain reading of `headway.backends.sampling`."""

import numpy as np
import pytest
import torch

from headway.backends.interface import BackendOptions, SampleRequest
from headway.backends.logits import adjust
from headway.backends.sampling import Sampling, adjustment, uniform
from headway.backends.torch.device import open_device
from headway.backends.torch.inputs import Bucket, InputBuffers
from headway.backends.torch.kernels.sampling import NOT_FINITE, sample_tokens
from tests.backends.torch.driver import Chunk, batch_of

VOCAB = 20_001
"""More than one of the kernel's blocks, and not a whole number of them."""

HISTORY = [5, 5, 17, 19_000, 5, 40, 40]
PROMPT_LEN = 4


def sampled(device_name, logits, samplings, banned=()):
    """One token for each sampling, all from the same logits."""
    device, count = open_device(device_name), len(samplings)
    bucket = Bucket(count, count, tile_rows=1)
    inputs = InputBuffers([bucket], ["full"], BackendOptions(16, count, None, VOCAB), device)
    requests = [SampleRequest(sampling, HISTORY, PROMPT_LEN, None) for sampling in samplings]
    inputs.write(batch_of(*[Chunk([0], [0], samples=[request]) for request in requests]), bucket)
    inputs.upload()

    rows = torch.tensor(logits, dtype=torch.float32, device=device.torch_device).repeat(count, 1)
    rows = adjust(rows, requests)
    can_sample = torch.ones(len(logits), dtype=torch.int8, device=device.torch_device)
    can_sample[list(banned)] = 0
    tokens = torch.empty(count, dtype=torch.int32, device=device.torch_device)
    sample_tokens(tokens, rows, can_sample, inputs.step(bucket), device)
    return tokens.tolist()


def expected(logits, sampling):
    x = np.array(logits, np.float64)
    change = adjustment(sampling, HISTORY, PROMPT_LEN)
    old = x[change.ids]
    x[change.ids] = np.where(old > 0, old / change.penalties, old * change.penalties)
    x[change.ids] += change.offsets
    if sampling.temperature == 0:
        return int(x.argmax())
    weights = np.exp((x - x.max()) / sampling.temperature)
    weights[weights < sampling.min_p] = 0
    if 0 < sampling.top_k < len(x):
        weights[weights < np.sort(weights)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        ranked = np.sort(weights)[::-1]
        last = np.searchsorted(ranked.cumsum(), sampling.top_p * ranked.sum())
        weights[weights < ranked[last]] = 0
    target = uniform(sampling.seed, len(HISTORY)) * weights.sum()
    return int(np.searchsorted(weights.cumsum(), target, side="right"))


@pytest.fixture(scope="module")
def logits():
    values = np.random.default_rng(0).normal(0, 3, VOCAB).astype(np.float32)
    values[HISTORY] = values.max() + np.float32(0.5)
    return values


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {},
        {"temperature": 0.3},
        {"temperature": 1e-300},
        {"top_k": 1},
        {"top_k": 40, "temperature": 2},
        {"top_k": 10**30},
        {"top_p": 0.7},
        {"top_p": 1e-9},
        {"min_p": 0.05},
        {"min_p": 1},
        {"min_p": 0.01, "top_k": 50, "top_p": 0.8, "temperature": 1.5},
        {"repetition_penalty": 1.3},
        {"presence_penalty": -0.5, "frequency_penalty": 1.0, "temperature": 0},
        {"logit_bias": {5: -100.0, VOCAB - 1: 15.0}, "top_k": 5},
    ],
    ids=str,
)
def test_a_draw_is_the_defined_one(settings, logits, device):
    samplings = [Sampling(seed, **settings) for seed in range(6)]
    assert sampled(device, logits, samplings) == [expected(logits, each) for each in samplings]


def test_each_row_has_its_own_settings(logits, device):
    samplings = [
        Sampling(1, temperature=0),
        Sampling(2, logit_bias={77: 100.0}),
        Sampling(3, top_k=3),
        Sampling(4, repetition_penalty=2.0),
    ]
    assert sampled(device, logits, samplings) == [expected(logits, each) for each in samplings]


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_a_filter_keeps_ties_and_nothing_just_below_them(settings, device):
    just_below = np.nextafter(np.float32(-1), np.float32(-2))
    logits = [-1.0, just_below, 0.0, -1.0, just_below, -1.0]
    samplings = [Sampling(seed, **settings) for seed in range(24)]
    assert set(sampled(device, logits, samplings)) == {0, 2, 3, 5}


def test_a_banned_id_is_never_drawn_and_takes_no_place_in_a_filter(device):
    samplings = [Sampling(0, temperature=0, logit_bias={1: 100.0})]
    samplings += [Sampling(seed, top_k=2) for seed in range(12)]
    tokens = sampled(device, [1.0, 50.0, 0.9, 0.8] + [0.0] * VOCAB, samplings, banned=[1])
    assert tokens[0] == 0
    assert set(tokens) == {0, 2}


def test_an_extreme_penalty_still_draws_a_token(logits, device):
    (token,) = sampled(device, logits, [Sampling(0, repetition_penalty=1e-44)])
    assert token in HISTORY


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_is_reported(value, logits, device):
    broken = logits.copy()
    broken[19_000] = value
    samplings = [Sampling(0), Sampling(0, temperature=0), Sampling(0, repetition_penalty=1.2)]
    assert sampled(device, broken, samplings) == [NOT_FINITE] * 3
