"""The backend's contract with the engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headway.backends.interface import SampleRequest, Scoring, SequenceResult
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
        Chunk(PROMPT, [2], draw=greedy()),
        Chunk(PROMPT, [3], draw=greedy(logprobs=10**6, logit_bias={7: 100.0})),
        Chunk(PROMPT, [4], draw=greedy(logprobs=0), scoring=Scoring(PROMPT[1:], logprobs=2)),
    )

    assert nothing == SequenceResult()
    assert plain == SequenceResult(likeliest)
    assert biased.token == biased.logprobs.token == 7
    assert biased.logprobs.logprob == pytest.approx(expected[-1, 7], abs=2e-4)
    np.testing.assert_allclose(by_id(biased.logprobs), expected[-1], atol=2e-4)
    assert (scored.token, scored.logprobs.top) == (likeliest, ())
    for entry, target, row in zip(scored.scores, PROMPT[1:], expected[:-1], strict=True):
        assert (entry.token, entry.logprob) == (target, pytest.approx(row[target], abs=2e-4))
        assert [token for token, _ in entry.top] == np.argsort(-row)[:2].tolist()


def test_ids_that_the_tokenizer_lacks_are_neither_drawn_nor_listed(
    folder, device, expected, likeliest
):
    backend = open_backend(folder, device, num_tokens=NUM_TOKENS, unused_tokens=[likeliest])
    draw = greedy(logprobs=10**6, logit_bias={NUM_TOKENS: 100.0})
    (result,) = run(backend, Chunk(PROMPT, [1], draw=draw))
    allowed = set(range(NUM_TOKENS)) - {likeliest}
    assert result.token == max(allowed, key=expected[-1].item)
    assert {token for token, _ in result.logprobs.top} == allowed


def test_nan_in_one_sequence_reaches_no_other(backend, likeliest):
    # These two skip their first rows, and so attend to slots that are still NaN.
    drawing, sound, scoring = run(
        backend,
        Chunk(PROMPT, [0], start=4, draw=greedy(logprobs=1)),
        Chunk(PROMPT, [1], draw=greedy()),
        Chunk(PROMPT, [2], start=3, scoring=Scoring([1], logprobs=0)),
    )
    assert (drawing.finite, scoring.finite) == (False, False)
    assert sound == SequenceResult(likeliest)


def test_sequences_can_share_a_page(backend, folder):
    prefix = random_tokens(16)
    run(backend, Chunk(prefix, [5]))
    chunks = [
        Chunk([*prefix, token], [5, token], start=16, draw=greedy(logprobs=10**6))
        for token in (8, 9)
    ]
    for chunk, result in zip(chunks, run(backend, *chunks), strict=True):
        expected = reference_logprobs(folder, chunk.tokens)[-1]
        np.testing.assert_allclose(by_id(result.logprobs), expected, atol=2e-4)


def test_a_pass_runs_only_the_sequences_it_keeps(backend, likeliest):
    step = backend.begin(batch_of(Chunk([1, 2], [1]), Chunk(PROMPT, [2], draw=greedy())))
    step.keep([1])
    assert step.advance(None)
    assert step.results() == [SequenceResult(likeliest)]
    assert backend.cache[:, :, 1].isnan().all()


def test_another_thread_can_use_it(backend, likeliest):
    chunk = Chunk(PROMPT, [1], draw=greedy(logit_bias={0: -1.0}), scoring=Scoring([1], 1))
    with ThreadPoolExecutor(1) as pool:
        (result,) = pool.submit(run, backend, chunk).result()
    assert (result.token, len(result.scores)) == (likeliest, 1)
