"""The backend's contract with the engine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from headway.backends.interface import SampleRequest, Scoring, SequenceOutput
from headway.backends.sampling import Sampling
from tests.backends.torch.driver import Chunk, batch_of, by_id, open_backend, random_tokens, run
from tests.reference import reference_logprobs
from tests.tiny import NUM_TOKENS, write_checkpoint

PROMPT = random_tokens(5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype="float32", num_hidden_layers=1)


@pytest.fixture(scope="module")
def expected(folder):
    return reference_logprobs(folder, PROMPT)


@pytest.fixture(scope="module")
def likeliest(expected):
    return int(expected[-1].argmax())


@pytest.fixture
def backend(folder, device):
    return open_backend(folder, device)


def greedy(logprobs=None, **settings):
    return SampleRequest(Sampling(0, temperature=0, **settings), PROMPT, len(PROMPT), logprobs)


def test_each_sequence_gets_what_it_asked_for(backend, expected, likeliest):
    nothing, plain, biased, scored = run(
        backend,
        Chunk(PROMPT, [1], end=3),
        Chunk(PROMPT, [2], samples=[greedy()]),
        Chunk(PROMPT, [3], samples=[greedy(logprobs=10**6, logit_bias={7: 100.0})]),
        Chunk(PROMPT, [4], samples=[greedy(logprobs=0)], scoring=Scoring(PROMPT[1:], logprobs=2)),
    )

    assert nothing == SequenceOutput()
    assert plain == SequenceOutput([likeliest])
    assert biased.tokens == [biased.logprobs[0].token] == [7]
    assert biased.logprobs[0].logprob == pytest.approx(expected[-1, 7], abs=2e-4)
    np.testing.assert_allclose(by_id(*biased.logprobs), expected[-1], atol=2e-4)
    assert (scored.tokens, scored.logprobs[0].top) == ([likeliest], ())
    for entry, target, row in zip(scored.scores, PROMPT[1:], expected[:-1], strict=True):
        assert (entry.token, entry.logprob) == (target, pytest.approx(row[target], abs=2e-4))
        assert [token for token, _ in entry.top] == np.argsort(-row)[:2].tolist()


def test_ids_that_the_tokenizer_lacks_are_neither_drawn_nor_listed(
    folder, device, expected, likeliest
):
    backend = open_backend(folder, device, num_tokens=NUM_TOKENS, unused_tokens=[likeliest])
    request = greedy(logprobs=10**6, logit_bias={NUM_TOKENS: 100.0})
    (result,) = run(backend, Chunk(PROMPT, [1], samples=[request]))
    allowed = set(range(NUM_TOKENS)) - {likeliest}
    assert result.tokens == [max(allowed, key=expected[-1].item)]
    assert {token for token, _ in result.logprobs[0].top} == allowed


def test_nan_in_one_sequence_reaches_no_other(backend, likeliest):
    # These two skip their first rows, and so attend to slots that are still NaN.
    sampling, sound, scoring = run(
        backend,
        Chunk(PROMPT, [0], start=4, samples=[greedy(logprobs=1)]),
        Chunk(PROMPT, [1], samples=[greedy()]),
        Chunk(PROMPT, [2], start=3, scoring=Scoring([1], logprobs=0)),
    )
    assert (sampling.finite, scoring.finite) == (False, False)
    assert sound == SequenceOutput([likeliest])


def test_sequences_can_share_a_page(backend, folder):
    prefix = random_tokens(16)
    run(backend, Chunk(prefix, [5]))
    chunks = [
        Chunk([*prefix, token], [5, token], start=16, samples=[greedy(logprobs=10**6)])
        for token in (8, 9)
    ]
    for chunk, result in zip(chunks, run(backend, *chunks), strict=True):
        expected = reference_logprobs(folder, chunk.tokens)[-1]
        np.testing.assert_allclose(by_id(*result.logprobs), expected, atol=2e-4)


def test_a_pass_runs_only_the_sequences_it_keeps(backend, likeliest):
    step = backend.begin(batch_of(Chunk([1, 2], [1]), Chunk(PROMPT, [2], samples=[greedy()])))
    step.keep([1])
    assert step.advance(None)
    assert step.results() == [SequenceOutput([likeliest])]
    assert all(cache[:, 1].isnan().all() for cache in backend.caches)


def test_another_thread_can_use_it(backend, likeliest):
    chunk = Chunk(PROMPT, [1], samples=[greedy(logit_bias={0: -1.0})], scoring=Scoring([1], 1))
    with ThreadPoolExecutor(1) as pool:
        (result,) = pool.submit(run, backend, chunk).result()
    assert (result.tokens, len(result.scores)) == ([likeliest], 1)


def test_each_of_a_sequences_last_rows_is_sampled_with_its_own_request(backend, expected):
    def after(length, **settings):
        return SampleRequest(Sampling(0, temperature=0, **settings), PROMPT[:length], 1, logprobs=1)

    only_five = replace(after(5), allowed=bytes([1 << 5]))
    plain, drafted = run(
        backend,
        Chunk(PROMPT, [1], end=2, samples=[after(2)]),
        Chunk(PROMPT, [2], samples=[after(3), after(4, logit_bias={7: 100.0}), only_five]),
    )

    assert plain.tokens == [expected[1].argmax()]
    assert drafted.tokens == [expected[2].argmax(), 7, 5]
    logprobs = [entry.logprob for entry in drafted.logprobs]
    assert logprobs == pytest.approx(expected[[2, 3, 4], drafted.tokens], abs=2e-4)


def test_a_draft_that_is_not_finite_keeps_the_tokens_before_it(backend, expected, likeliest):
    run_head = backend._decoder.run_head

    def spoil_second_row(logits, *rows):
        run_head(logits, *rows)
        logits[1] = np.nan

    with patch.object(backend._decoder, "run_head", spoil_second_row):
        backend._graphs = [partial(backend._launch, bucket) for bucket in backend._buckets]
        drafted, plain = run(
            backend,
            Chunk(PROMPT, [1], samples=[greedy(logprobs=0)] * 3),
            Chunk(PROMPT, [2], samples=[greedy(logprobs=0)]),
        )

    assert (drafted.tokens, drafted.finite) == ([expected[2].argmax()], False)
    assert [entry.token for entry in drafted.logprobs] == drafted.tokens
    assert (plain.tokens, plain.finite) == ([likeliest], True)
    assert plain.logprobs[0].logprob == pytest.approx(expected[-1, likeliest], abs=2e-4)
