"""Tokens and logprobs, against the definition written out plainly."""

from collections import Counter

import numpy as np
import pytest

from headway.backends.interface import SampleRequest, Scoring
from headway.backends.sampling import Sampling, uniform
from tests.backends.cpu.passes import batch, finish_with_logits, open_backend, run
from tests.tiny import write_checkpoint

PROMPT = [5, 80, 81, 5, 300, 17, 17, 17, 200]
PART = (PROMPT, 0, [0])
VOCAB = 416


def all_logits(backend, vocab_size=VOCAB):
    started = backend.begin(batch(PART, scorings=[Scoring([0], 0)]))
    return finish_with_logits(started, vocab_size).astype(np.float64)


def sample(backend, samplings, logprobs=None):
    samples = [[SampleRequest(sampling, PROMPT, 4, logprobs)] for sampling in samplings]
    return run(
        backend, batch(*[(PROMPT, 0, [page]) for page in range(len(samples))], samples=samples)
    )


def expected_token(logits, sampling):
    logits = logits.copy()
    for token in set(PROMPT):
        penalty = sampling.repetition_penalty
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token, count in Counter(PROMPT[4:]).items():
        logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    if not sampling.temperature:
        return logits.argmax()

    weights = np.exp((logits - logits.max()) / sampling.temperature)
    weights[weights < sampling.min_p] = 0
    order = np.argsort(-weights)
    weights[order[sampling.top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= sampling.top_p * weights.sum()]] = 0
    chance = uniform(sampling.seed, len(PROMPT))
    return np.searchsorted(np.cumsum(weights), chance * weights.sum(), side="right")


LIFTED = {5: 9.0, 17: 12.0, 80: 8.0, 200: 9.0}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-5},
        {"temperature": 1},
        {"temperature": 1000},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_k": 7},
        {"temperature": 2, "top_p": 1e-9},
        {"temperature": 2, "top_p": 0.6},
        {"temperature": 2, "min_p": 0.3},
        {"temperature": 2, "min_p": 1},
        {"temperature": 3, "top_k": 50, "top_p": 0.8, "min_p": 0.05},
        {"logit_bias": LIFTED, "repetition_penalty": 3},
        {"logit_bias": LIFTED, "presence_penalty": 2},
        {"logit_bias": LIFTED, "frequency_penalty": 1.5},
        {"logit_bias": {7: 100}},
    ],
    ids=str,
)
def test_a_sampled_token_follows_the_definition(tiny_model, variant, settings):
    backend = open_backend(tiny_model, variant)
    logits = all_logits(backend)[-1]
    samplings = [Sampling(seed, **settings) for seed in range(50)]
    tokens = [result.tokens[0] for result in sample(backend, samplings)]
    assert tokens == [expected_token(logits, sampling) for sampling in samplings]


def test_filters_find_their_tokens_anywhere_in_a_large_vocabulary(tmp_path):
    """At this size, spans are longer than their least length and the last one is short."""
    size = 270_001
    backend = open_backend(write_checkpoint(tmp_path, vocab_size=size))
    logits = all_logits(backend, size)[-1]
    ends = {token: logits.max() + 1 + token / size - logits[token] for token in (0, size - 1)}
    filters = [{"temperature": 0}, {"top_k": 40}, {"min_p": 0.5}, {"top_k": 900, "top_p": 0.1}]
    samplings = [
        Sampling(seed, logit_bias=ends if seed % 2 else {}, **settings)
        for seed in range(12)
        for settings in filters
    ]
    tokens = [result.tokens[0] for result in sample(backend, samplings)]
    assert tokens == [expected_token(logits, sampling) for sampling in samplings]
    assert ends.keys() <= set(tokens)


def test_the_chances_are_uniform_over_seeds_and_over_positions():
    for chances in ([uniform(n, 7) for n in range(9000)], [uniform(7, n) for n in range(9000)]):
        assert np.histogram(chances, 9, (0, 1))[0] == pytest.approx([1000] * 9, rel=0.1)


def test_an_id_that_the_tokenizer_lacks_is_never_sampled_or_listed(tiny_model):
    backend = open_backend(tiny_model, num_tokens=6, unused_tokens=[2])
    samplings = [Sampling(seed, 1000, logit_bias={2: 100, 410: 100}) for seed in range(50)]
    results = sample(backend, samplings, logprobs=20)
    assert {result.tokens[0] for result in results} == {0, 1, 3, 4, 5}
    assert {token for token, _ in results[0].logprobs[0].top} == {0, 1, 3, 4, 5}


def test_logprobs_are_the_models_own_for_prompt_and_output(tiny_model):
    backend = open_backend(tiny_model)
    logits = all_logits(backend)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    forced = SampleRequest(Sampling(0, 0.5, logit_bias={7: 100}), PROMPT, len(PROMPT), 3)
    (result,) = run(backend, batch(PART, samples=[[forced]], scorings=[Scoring(PROMPT[1:], 3)]))

    reported = [*result.scores, *result.logprobs]
    for row, token, found in zip(expected, [*PROMPT[1:], 7], reported, strict=True):
        assert (found.token, found.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert [id for id, _ in found.top] == np.argsort(-row)[:3].tolist()


def test_a_sequence_that_is_not_finite_fails_alone(tiny_model, variant):
    backend = open_backend(tiny_model, variant)
    greedy = [SampleRequest(Sampling(0, 0), PROMPT, 4, None)]
    parts = [(PROMPT, 0, [page]) for page in range(3)]
    scorings = [None, Scoring(PROMPT[1:], 2), None]
    started = backend.begin(batch(*parts, samples=[greedy, (), greedy], scorings=scorings))
    started.activations()[: 2 * len(PROMPT)] = np.inf
    started.advance(None)
    assert [result.finite for result in started.results()] == [False, False, True]


def request_after(history):
    """Penalties, a mask and logprobs, which all differ from one position to the next."""
    sampling = Sampling(7, top_p=0.9, frequency_penalty=1.0, repetition_penalty=1.5)
    allowed = np.random.default_rng(len(history)).bytes(VOCAB // 8)
    return SampleRequest(sampling, list(history), len(PROMPT), 2, allowed)


def decode(backend, history, pages, drafts=()):
    """The output for the last token of `history` and its drafts, beside another sequence."""
    rows = [history[-1], *drafts]
    requests = [request_after(history + rows[1:n]) for n in range(1, len(rows) + 1)]
    parts = (PROMPT, 0, [30]), (rows, len(history) - 1, pages)
    return run(backend, batch(*parts, samples=[[request_after(PROMPT)], requests]))[1]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_several_positions_in_a_step_give_what_they_give_one_at_a_time(tmp_path, family, variant):
    backend = open_backend(write_checkpoint(tmp_path, family), variant)
    run(backend, batch(PART, (PROMPT, 0, [10])))
    history, logprobs = list(PROMPT), []
    for _ in range(150):  # more than one block of logits
        output = decode(backend, history, range(10))
        history += output.tokens
        logprobs += output.logprobs
    tokens, pages = history[len(PROMPT) :], range(10, 20)

    wrong = decode(backend, PROMPT, pages, [*tokens[:3], tokens[3] ^ 1, *tokens[4:30]])
    assert wrong.logprobs[:4] == logprobs[:4]
    assert wrong.logprobs[4] != logprobs[4]
    # This step starts where the drafts went wrong, over the keys and values that they left.
    right = decode(backend, history[: len(PROMPT) + 4], pages, tokens[4:-1])
    assert (right.tokens, right.logprobs) == (tokens[4:], logprobs[4:])


def test_a_draft_that_is_not_finite_spares_the_rows_before_it(tiny_model, variant):
    backend = open_backend(tiny_model, variant)
    work = batch(PART, samples=[[request_after(PROMPT[:n]) for n in range(6, 10)]])
    (clean,) = run(backend, work)
    started = backend.begin(work)
    started.activations()[7] = np.nan
    started.advance(None)
    (output,) = started.results()
    assert (output.tokens, output.logprobs) == (clean.tokens[:2], clean.logprobs[:2])
    assert not output.finite
