"""A draft model keeps its state right, gives way, and changes no reply.

A model that drafts for itself must guess every token, so any wrong guess is a fault in its state.
"""

import random
from dataclasses import replace

import pytest

from headway.backends.cpu import CpuBackend
from headway.checkpoints import Checkpoint
from headway.device.turn import SoleTurn
from headway.engine import loading
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.engine.speculation.draft_loading import load_draft_model, open_draft_model
from headway.engine.speculation.draft_model import PROBE_PERIOD, DraftModel
from headway.exceptions import HeadwayError
from headway.llm import SamplingParams, StructuredOutputsParams
from headway.scheduling.tokens.cost import ONE_TOKEN, CostModel
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.urgency import PriorityClass, Urgency
from tests.drafting import make_rows_free, replies
from tests.published import distinct_cases, qwen3_5
from tests.tiny import NUM_TOKENS, add_tokens, update_json, write_checkpoint

INT8 = EngineOptions(device="cpu", quantize="int8", speculation="off")
PARAMS = SamplingParams(n=2, seed=0, max_tokens=70, ignore_eos=True, frequency_penalty=0.2)
PROMPT = [*range(5, 65)]
HUGE_SAVING = 1e3


class SelfDrafting:
    """Drives a model's own `DraftModel` as an engine would, along the replies that it gives."""

    def __init__(self, folder, options=INT8, **draft_options):
        self.target, self.turn = load(folder, options), SoleTurn()
        checkpoint = Checkpoint.open(folder)
        draft = open_draft_model(folder, checkpoint, "cpu")
        options = replace(options, **draft_options)
        self.model = load_draft_model(draft, checkpoint, options, self.turn)
        self.to_come = {}

    def start(self, prompt=PROMPT, params=PARAMS, **urgency):
        found, sequences = replies(self.target, prompt, params), []
        for request in self.target.input_processor.requests(prompt, params, Urgency(**urgency)):
            sequence = Sequence(request.id, list(prompt), request.urgency, status=Status.RUNNING)
            self.to_come[sequence] = [delta.token for delta in found[request.sampling.seed]]
            self.model.add(request, sequence)
            self.commit(sequence, 1)
            sequences.append(sequence)
        return sequences

    def commit(self, sequence, count):
        sequence.tokens += self.to_come[sequence][:count]
        del self.to_come[sequence][:count]

    def catch_up(self, sequences):
        """Returns how many passes that took, if it ended."""
        for passes in range(100):
            if all(map(self.model.is_ready, sequences)):
                return passes
            self.model.catch_up(sequences, HUGE_SAVING)
        return None

    def draft(self, lengths):
        self.catch_up(lengths)
        drafts = {sequence: Draft("model") for sequence in lengths}
        for length in range(max(lengths.values())):
            self.model.extend(
                {s: d for s, d in drafts.items() if len(d.tokens) == length < lengths[s]}
            )
        return {sequence: draft.tokens for sequence, draft in drafts.items()}

    def guesses(self, sequence, length=3):
        return self.draft({sequence: length})[sequence] == self.to_come[sequence][:length]

    def holds_memory(self):
        return any(pool.unheld < pool.size for pool in self.model.cache.pools)


@pytest.fixture(params=["llama", "gemma3_text", "qwen3_5"])
def folder(request, tmp_path, published):
    if request.param == "qwen3_5":
        return published(qwen3_5.DENSE)
    return write_checkpoint(tmp_path, request.param)


def assert_guesses_every_token(folder, params, options=INT8):
    run, rng = SelfDrafting(folder, options), random.Random(0)
    sequences = run.start(params=params)
    while lengths := {s: min(rng.randint(1, 5), len(run.to_come[s])) for s in sequences}:
        assert run.draft(lengths) == {s: run.to_come[s][: lengths[s]] for s in sequences}
        for sequence in sequences:  # as if drafts were cut short, or came from another source
            run.commit(sequence, rng.choice([1, 1, 2, 3, 6, 20]))
            if not run.to_come[sequence]:
                run.model.forget(sequence)
        sequences = [sequence for sequence in sequences if run.to_come[sequence]]
    assert not run.holds_memory()


@pytest.mark.parametrize(
    ("changes", "dtype"), [({}, "auto"), ({"temperature": 0, "frequency_penalty": 0}, "int8")]
)
def test_a_model_guesses_every_token_of_its_own_replies(folder, changes, dtype):
    options = replace(INT8, kv_cache_dtype=dtype)
    assert_guesses_every_token(folder, replace(PARAMS, **changes), options)


@pytest.mark.parametrize("case", distinct_cases(), ids=str)
def test_every_family_can_draft(published, case):
    assert_guesses_every_token(published(case), replace(PARAMS, max_tokens=12))


def test_a_long_prompt_is_computed_in_chunks_and_only_if_that_pays(folder):
    run = SelfDrafting(folder)
    sequences = run.start([5 + at % 200 for at in range(1200)], replace(PARAMS, n=1))
    for saving in (0, 1e-9):
        run.model.catch_up(sequences, saving)
        assert not run.holds_memory()
    assert run.catch_up(sequences) >= 3
    assert run.guesses(*sequences)


def test_a_next_turn_is_not_computed_again_unless_it_is_another_tenants(folder):
    run, prompt = SelfDrafting(folder), [5 + at % 200 for at in range(600)]
    params = replace(PARAMS, n=1, max_tokens=8)
    (first,) = run.start(prompt, params, tenant="a")
    assert run.guesses(first)
    run.model.forget(first)
    same, other = (run.start([*prompt, 7, 8, 9], params, tenant=name) for name in "ab")
    assert run.catch_up(same) == 1 < run.catch_up(other)
    assert run.guesses(*same)


def test_an_unused_model_corrects_a_time_that_is_too_high(folder):
    run = SelfDrafting(folder)
    run.model._cost = CostModel([(ONE_TOKEN, 100.0)])
    drafts = {sequence: Draft("model") for sequence in run.start(params=replace(PARAMS, n=1))}
    for _ in range(10 * PROBE_PERIOD):
        run.model.catch_up(drafts, saving=0)
    assert run.model.seconds(drafts) < 50
    assert not run.holds_memory()


def test_a_pass_stops_for_a_better_class_or_without_the_turn(folder, monkeypatch):
    run = SelfDrafting(folder)
    (sequence,) = run.start(params=replace(PARAMS, n=1))
    run.catch_up([sequence])
    drafts = {sequence: Draft("model")}
    for length in range(3):
        run.turn.pause_word[0] = PriorityClass.INTERACTIVE
        run.model.extend(drafts)
        run.turn.pause_word[0] = PriorityClass.NORMAL
        run.model.end_round()
        with monkeypatch.context() as patch:
            patch.setattr(run.turn, "take", lambda priority: False)
            run.model.extend(drafts)
        run.model.extend(drafts)
        assert drafts[sequence].tokens == run.to_come[sequence][: length + 1]


def test_short_memory_goes_to_the_more_urgent_and_else_to_the_first(tiny_model):
    run = SelfDrafting(tiny_model, kv_cache_memory=4 * 6 * 8704)  # 6 pages
    params = replace(PARAMS, n=1)
    (bulk,), (first,), (second,) = (
        run.start([at + shift for at in PROMPT], params, priority=priority)
        for shift, priority in enumerate([10, 0, 0])
    )
    assert [run.guesses(each) for each in (bulk, first, second)] == [True, True, False]
    run.commit(first, 1)
    assert run.guesses(first)
    run.commit(first, 40)  # past its longest context
    assert not run.guesses(first, 1)


def test_bulk_drafts_end_early_if_no_state_slot_can_be_spared(published, caplog):
    run = SelfDrafting(published(qwen3_5.DENSE), max_num_seqs=2)
    (sequence,) = run.start(params=replace(PARAMS, n=1), priority=10)
    run.catch_up([sequence])
    pool = run.model.cache.slots.pool
    while pool.unheld > 1:
        pool.allocate()
    assert run.draft({sequence: 3})[sequence] == run.to_come[sequence][:1]
    assert not caplog.records


@pytest.fixture
def drafted(monkeypatch):
    """Has engines take drafts for free, since a tiny model's never pay. Counts their tokens."""
    counts, catch_up, extend = [], DraftModel.catch_up, DraftModel.extend

    def counted(self, drafts):
        before = sum(len(draft.tokens) for draft in drafts.values())
        extend(self, drafts)
        counts.append(sum(len(draft.tokens) for draft in drafts.values()) - before)

    monkeypatch.setattr(DraftModel, "seconds", lambda self, drafts: 0.0)
    monkeypatch.setattr(DraftModel, "catch_up", lambda self, s, _: catch_up(self, s, HUGE_SAVING))
    monkeypatch.setattr(DraftModel, "extend", counted)
    return counts


def with_draft_model(target, draft):
    loaded = load(target, replace(INT8, speculation="auto", draft_model=draft))
    make_rows_free(loaded.core)
    return loaded


@pytest.mark.parametrize("shape", [None, StructuredOutputsParams(regex="[a-z ]{40}")])
def test_replies_are_unchanged_by_a_model_of_another_family(tiny_model, folder, drafted, shape):
    params = replace(PARAMS, max_tokens=30, logprobs=1, structured_outputs=shape)
    expected = replies(load(tiny_model, INT8), "Hi", params)
    assert replies(with_draft_model(tiny_model, folder), "Hi", params) == expected
    assert sum(drafted)


def test_an_engine_accepts_what_a_model_drafts_for_itself_after_the_first_token(folder, drafted):
    loaded, steps = with_draft_model(folder, folder), []
    loaded.core.add(loaded.input_processor.requests(PROMPT, replace(PARAMS, n=1), Urgency()))
    while loaded.core.has_work:
        if deltas := loaded.core.step():
            steps.append((len(deltas), len(drafted)))
    assert steps[:2] == [(1, 0), (1, 0)]
    assert sum(tokens for tokens, _ in steps) > 2 * len(steps)


def test_a_round_of_drafts_takes_one_turn_on_the_device(tiny_model, drafted, monkeypatch):
    loaded, events = with_draft_model(tiny_model, tiny_model), []
    monkeypatch.setattr(SoleTurn, "take", lambda *_: events.append("take") or True)
    monkeypatch.setattr(SoleTurn, "release", lambda _: events.append("release"))
    loaded.core.add(loaded.input_processor.requests(PROMPT, replace(PARAMS, n=1), Urgency()))
    while loaded.core.has_work:
        events.clear()
        loaded.core.step()
        assert events in (["take", "release"], 2 * ["take", "release"])  # the drafts', the step's
    assert len(drafted) > 20


def test_a_reply_that_another_engine_began_gets_drafts(folder, drafted):
    params, loaded = replace(PARAMS, n=1), with_draft_model(folder, folder)
    (expected,) = replies(load(folder, INT8), PROMPT, params).values()
    tokens, steps = [delta.token for delta in expected], []
    (request,) = loaded.input_processor.requests(PROMPT, params, Urgency())
    loaded.core.add([replace(request, output=tokens[:30])])
    while loaded.core.has_work:
        steps += filter(None, [loaded.core.step()])
    assert [delta.token for deltas in steps for delta in deltas] == tokens[30:]
    assert len(steps) < 20


def test_the_target_may_have_a_few_tokens_that_the_draft_model_lacks(tmp_path, drafted, caplog):
    target = write_checkpoint(tmp_path / "target", vocab_size=NUM_TOKENS + 128)
    add_tokens(target, ["<a>", "<b>"])
    # Its embedding has no padding.
    draft = write_checkpoint(tmp_path / "draft", vocab_size=NUM_TOKENS, hidden_size=48)
    params, prompt = replace(PARAMS, logit_bias={NUM_TOKENS + 1: 3}), [5, NUM_TOKENS, 6]
    expected = replies(load(target, INT8), prompt, params)
    assert replies(with_draft_model(target, draft), prompt, params) == expected
    assert sum(drafted)
    assert not caplog.records


def test_a_fault_in_the_draft_model_fails_no_request(tiny_model, drafted, caplog):
    loaded, faults = with_draft_model(tiny_model, tiny_model), []

    def fail(batch):
        faults.append(batch)
        raise OSError("a table on disk is gone")

    loaded.core.speculator.stepwise._backend.begin = fail
    expected = replies(load(tiny_model, INT8), "Hi", PARAMS)
    assert replies(loaded, "Hi", PARAMS) == replies(loaded, "Hi", PARAMS) == expected
    assert len(faults) == len(caplog.records) == 1


def test_an_unsuitable_model_is_refused_before_the_target_loads(
    tiny_model, tiny_embedder, tmp_path, monkeypatch
):
    unknown = write_checkpoint(tmp_path / "unknown")
    update_json(unknown / "config.json", model_type="gpt2")
    causes = {
        tmp_path / "missing": "no such folder",
        tiny_embedder: "is an embedder",
        unknown: "not built in",
        write_checkpoint(tmp_path / "other", tokenizer="sentencepiece"): "another vocabulary",
    }
    monkeypatch.setattr(CpuBackend, "__init__", lambda *_: pytest.fail("a model was loaded"))
    for draft, cause in causes.items():
        with pytest.raises(HeadwayError, match=f"^draft_model.*{cause}.*$"):
            with_draft_model(tiny_model, draft)
    with pytest.raises(HeadwayError, match="draft_model is only for built-in models"):
        load(unknown, EngineOptions(draft_model=tiny_model))
    monkeypatch.setattr(loading, "available_memory", lambda: 10**8)
    with pytest.raises(HeadwayError, match="leave draft_model out"):
        with_draft_model(tiny_model, tiny_model)
    monkeypatch.setattr(loading, "choose_device", lambda *_, **__: "cuda")
    with pytest.raises(HeadwayError, match="needs its target on a CPU"):
        with_draft_model(tiny_model, tiny_model)
