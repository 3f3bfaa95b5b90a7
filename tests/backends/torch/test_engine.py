"""The scheduler and the backend together. A sequence must get the tokens that it gets alone."""

import pytest

from headway.llm import LLM, SamplingParams
from headway.scheduling.sequence import Status
from tests.backends.torch.driver import needs_gpu, random_tokens
from tests.reference import reference_logprobs
from tests.tiny import NUM_TOKENS, write_checkpoint

pytestmark = needs_gpu

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
PAGE_BYTES = 16 * 2 * 4 * 2 * 16 * 4  # tokens, K and V, layers, KV heads, head_dim, float32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # In float32, rounding that varies with the batch is too small to change a token here.
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype="float32")


def assert_greedy(folder, output):
    prompt, reply = list(output.prompt_token_ids), output.outputs[0].token_ids
    logprobs = reference_logprobs(folder, prompt + reply)[len(prompt) - 1 : -1, :NUM_TOKENS]
    assert len(reply) == GREEDY.max_tokens
    assert reply == logprobs.argmax(axis=1).tolist()


def test_a_batch_of_mixed_lengths_is_right(folder):
    prompts = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 300, 1500)]
    for output in LLM(folder, device="cuda", max_num_seqs=4).generate(prompts, GREEDY):
        assert_greedy(folder, output)


def test_a_cache_hit_changes_nothing(folder):
    llm, prefix = LLM(folder, device="cuda"), random_tokens(70)
    llm.generate([*prefix, 5], GREEDY)
    (output,) = llm.generate([*prefix, 6], GREEDY)
    assert output.num_cached_tokens == 64
    assert_greedy(folder, output)


def test_an_urgent_request_preempts_bulk_ones_and_all_are_right(folder):
    engine = LLM(folder, device="cuda", kv_cache_memory=12 * PAGE_BYTES).engine
    bulk = [engine.add_request(random_tokens(50, i), GREEDY, priority="bulk") for i in range(2)]
    for _ in range(10):
        engine.step()
    urgent = engine.add_request(random_tokens(100, 9), GREEDY, priority="interactive")

    outputs, statuses = {}, set()
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step() if output.finished}
        statuses |= {sequence.status for sequence in engine.waiting.values()}

    assert Status.PREEMPTED in statuses
    assert next(iter(outputs)) == urgent
    for request_id in [urgent, *bulk]:
        assert_greedy(folder, outputs[request_id])


def test_a_seed_holds_beside_other_requests(folder):
    llm, prompt = LLM(folder, device="cuda"), random_tokens(9)
    params = SamplingParams(seed=1, top_p=0.9, frequency_penalty=0.5, ignore_eos=True)
    (alone,) = llm.generate(prompt, params)
    _, beside = llm.generate([random_tokens(90, seed=1), prompt], [GREEDY, params])
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
