"""The scheduler and the backend together. A sequence must get the tokens that it gets alone."""

from functools import partial
from unittest.mock import patch

import pytest

from headway.backends.torch.device import open_device
from headway.llm import LLM, SamplingParams, StructuredOutputsParams
from headway.scheduling.tokens.masks import MaskPlanner
from headway.scheduling.tokens.sequence import Status
from tests.backends.torch.driver import needs_gpu, random_tokens
from tests.drafting import draft_with
from tests.reference import reference_logprobs
from tests.tiny import NUM_TOKENS, write_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PAGE_BYTES = 16 * 2 * 2 * 16 * 4  # tokens, K and V, KV heads, head_dim, float32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # In float32, rounding that varies with the batch is too small to change a token here.
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype="float32", num_hidden_layers=1)


@pytest.fixture
def load(folder, device):
    """To `LLM`, "cpu" means the C kernels. So it asks for "cuda", and gets the tests' device."""
    with (
        patch("headway.backends.torch.backend.open_device", return_value=open_device(device)),
        patch("headway.backends.torch.TorchBackend.check"),  # it would hide a fault by falling back
    ):
        yield partial(LLM, folder, device="cuda", max_num_seqs=4)


def assert_greedy(folder, output):
    prompt, reply = list(output.prompt_token_ids), output.outputs[0].token_ids
    logprobs = reference_logprobs(folder, prompt + reply)[len(prompt) - 1 : -1, :NUM_TOKENS]
    assert len(reply) == GREEDY.max_tokens
    assert reply == logprobs.argmax(axis=1).tolist()


@needs_gpu
def test_a_batch_of_mixed_lengths_is_right(load, folder):
    prompts = [random_tokens(length, seed=length) for length in (1, 15, 16, 17, 300, 1500)]
    for output in load().generate(prompts, GREEDY):
        assert_greedy(folder, output)


def test_a_cache_hit_changes_nothing(load, folder):
    llm, prefix = load(), random_tokens(18)
    llm.generate([*prefix, 5], GREEDY)
    (output,) = llm.generate([*prefix, 6], GREEDY)
    assert output.num_cached_tokens == 16
    assert_greedy(folder, output)


def test_an_urgent_request_preempts_bulk_ones_and_all_are_right(load, folder):
    by_priority_alone = {"max_slowdown": 1, "starvation_share": 0}  # both go by the clock
    engine = load(kv_cache_memory=3 * PAGE_BYTES, **by_priority_alone).engine
    bulk = [engine.add_request(random_tokens(5, i), GREEDY, priority="bulk") for i in range(2)]
    for _ in range(3):
        engine.step()
    urgent = engine.add_request(random_tokens(20, 9), GREEDY, priority="interactive")

    outputs, statuses = {}, set()
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step() if output.finished}
        statuses |= {sequence.status for sequence in engine.waiting.values()}

    assert Status.PREEMPTED in statuses
    assert next(iter(outputs)) == urgent
    for request_id in [urgent, *bulk]:
        assert_greedy(folder, outputs[request_id])


def test_drafts_change_no_token_and_save_steps(load):
    shape = StructuredOutputsParams(regex="[a-f]{3} the [0-9]{2}")
    params = SamplingParams(seed=0, frequency_penalty=1, logprobs=0, structured_outputs=shape)
    llm, prompt, asked = load(max_num_seqs=1), random_tokens(12), []
    plain = llm.generate(prompt, params)[0].outputs[0]

    def right_then_wrong(request, tokens, limit):
        asked.append(given := len(tokens) - len(prompt))
        return [*plain.token_ids[given : given + 4], plain.token_ids[-1]]

    with llm.engine._driver.exclusive() as core:
        assert not core.speculator, "on a GPU, drafts can change the rounding"
        draft_with(core, right_then_wrong)
    with patch.object(MaskPlanner, "draft_seconds", lambda *_: 60):
        drafted = llm.generate(prompt, params)[0].outputs[0]
    assert drafted.token_ids == plain.token_ids
    assert drafted.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)
    assert len(asked) < len(plain.token_ids) - 2


def test_a_sliding_layer_reuses_the_pages_that_leave_its_window(load, tmp_path, monkeypatch):
    monkeypatch.setattr("headway.backends.torch.inputs._BUCKET_SIZES", (4, 12))
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1, "sliding_window": 3}
    write_checkpoint(tmp_path, "mistral", dtype="float32", **shape)
    llm = LLM(tmp_path, device="cuda", max_num_seqs=1, kv_cache_memory=4 * PAGE_BYTES // 2)
    (output,) = llm.generate(random_tokens(60), GREEDY)  # the reply ends past the four pages
    assert_greedy(tmp_path, output)


def test_a_seed_holds_beside_other_requests(load):
    llm, prompt = load(), random_tokens(9)
    params = SamplingParams(seed=1, top_p=0.9, frequency_penalty=0.5, max_tokens=5)
    (alone,) = llm.generate(prompt, params)
    _, beside = llm.generate([random_tokens(4, seed=1), prompt], [GREEDY, params])
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids


def test_a_shape_binds_only_its_own_row(load, folder):
    shape = StructuredOutputsParams(regex="[0-9]{3}")
    shaped = [SamplingParams(temperature=each, structured_outputs=shape) for each in (0, 1)]
    plain, *outputs = load().generate([random_tokens(4)] * 3, [GREEDY, *shaped])
    assert_greedy(folder, plain)
    assert [output.outputs[0].text.isdigit() for output in outputs] == [True, True]
