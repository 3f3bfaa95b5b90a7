"""An engine drafts with its checkpoint's own head, and needs none."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from headway.backends.cpu.backend import CpuPass
from headway.backends.cpu.memory import cache_layout
from headway.backends.interface import SequenceOutput
from headway.checkpoints import Checkpoint
from headway.device.turn import SoleTurn
from headway.engine.loading import assemble, load, load_stage
from headway.engine.options import EngineOptions
from headway.engine.pipeline import StepOutput
from headway.engine.speculation.draft_head import (
    MIN_SCORED_TOKENS,
    STALE_STEPS,
    HeadDrafter,
    ids_to_score,
)
from headway.llm import SamplingParams, StructuredOutputsParams
from headway.scheduling.tokens.sequence import Sequence
from headway.urgency import Urgency
from tests.hosting.test_planning import Chain, plan
from tests.published import qwen3_5

PARAMS = SamplingParams(
    seed=0, max_tokens=120, ignore_eos=True, temperature=0.7, logprobs=1, prompt_logprobs=1
)
GREEDY = {"temperature": 0, "frequency_penalty": 2}
AUTO, OFF = EngineOptions(device="cpu"), EngineOptions(device="cpu", speculation="off")


def reply(loaded, params=PARAMS, given=()):
    """The deltas, and how many steps gave them. The draft head is the only drafter, and the
    policy sees a large model's costs: a row and a pass of the head each add a tenth of a step."""
    core, deltas, steps = loaded.core, [], 0
    if core.speculator:
        core.speculator._drafters.clear()
        core.scheduler.drafts._cost = SimpleNamespace(predict=lambda shape: (9 + shape.rows) * 1e-9)
    (request,) = loaded.input_processor.requests("Hello world", params, Urgency())
    core.add([replace(request, id="", output=[delta.token for delta in given])])
    with patch.object(HeadDrafter, "seconds_per_pass", 1e-9):
        while core.has_work:
            deltas += (new := core.step())
            steps += bool(new)
    return deltas, steps


def with_head(change):
    """`change(name, array)` gives each of the head's tensors a new name and value, or None."""

    def tensors(config, random):
        for name, array in qwen3_5.predicting_tensors(config, random):
            if changed := change(name, array) if name.startswith("mtp.") else (name, array):
                yield changed

    return replace(qwen3_5.PREDICTING, tensors=tensors)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, GREEDY),
        ({}, {}),
        ({"quantize": "int8", "kv_cache_dtype": "int8"}, {}),
        ({}, GREEDY | {"structured_outputs": StructuredOutputsParams(regex="(?s:.)*")}),
    ],
    ids=["greedy", "sampled", "int8", "grammar"],
)
def test_a_head_that_predicts_gives_the_same_reply_in_fewer_steps(
    published, monkeypatch, options, changes
):
    # So that drafts get masks on a busy machine too.
    monkeypatch.setattr("headway.scheduling.tokens.masks.MaskPlanner.draft_seconds", lambda *_: 60)
    folder, params = published(qwen3_5.PREDICTING), replace(PARAMS, **changes)
    expected, _ = reply(load(folder, replace(OFF, **options)), params)
    for given in (40, 0):  # at first it resumes a reply that another engine began
        deltas, steps = reply(load(folder, replace(AUTO, **options)), params, expected[:given])
        assert deltas == expected[given:]
        assert steps < 0.75 * len(deltas)


@pytest.mark.parametrize("factor", [-1, np.nan])
def test_a_head_that_is_always_wrong_is_seldom_asked(tmp_path, factor):
    case = with_head(lambda name, x: (name, x * factor if "fc.weight" in name else x))
    with patch.object(CpuPass, "draft", autospec=True, side_effect=CpuPass.draft) as draft:
        _, steps = reply(load(case.write(tmp_path), AUTO), replace(PARAMS, max_tokens=300))
    assert 0 < draft.call_count < 0.15 * steps


def test_a_stalled_pass_does_not_price_the_head_out():
    head = HeadDrafter(cache=None)

    def after(*timings):
        for seconds in timings:
            head.stepped(StepOutput(0, {0: SequenceOutput(drafts=[5, 6])}, 1, False, seconds))
        return head.seconds_per_pass

    assert after(2, 2, 100) == 1
    assert after(100, 100) == 50
    for _ in range(5):  # stopped for a better class before its first pass
        head.stepped(StepOutput(0, {0: SequenceOutput()}, 1, False, 1e-6))
    assert after() == 50
    assert after(*STALE_STEPS * [0]) == 0


@pytest.mark.parametrize("tied", [False, True])
def test_the_last_stage_drafts_and_its_plan_has_room_for_that(tmp_path, tied):
    folder = qwen3_5.PREDICTING.changed("", tie_word_embeddings=tied).write(tmp_path)
    plans, plain = plan(folder, 4), plan(folder, 4, speculation="off")
    parts = [Checkpoint.open(folder, each.layers) for each in plans]
    stages = [load_stage(x, AUTO, lambda _: SoleTurn(), plans[0].capacity) for x in parts]

    split = assemble(Checkpoint.open(folder), AUTO, Chain(stages))
    deltas, steps = reply(split)
    assert deltas == reply(load(folder, OFF))[0]
    assert steps < 0.75 * len(deltas)
    # As if the last stage had been replaced by one that could not load the head.
    stages[-1].backend = load_stage(parts[-1], OFF, lambda _: SoleTurn(), plans[0].capacity).backend
    split.core.scheduler.restart()
    assert reply(split) == (deltas, len(deltas))

    def beside_weights(plan, part):
        cache = cache_layout(part.spec.stateful_parts, "auto").bytes_of(plan.capacity)
        return plan.memory - cache - part.weights.nbytes

    last = parts[-1].with_draft_head()
    assert last.weights.nbytes > parts[-1].weights.nbytes
    assert beside_weights(plans[-1], last) == beside_weights(plain[-1], parts[-1])


def test_with_speculation_off_the_head_is_not_loaded_and_takes_no_cache(published):
    folder = published(qwen3_5.DENSE)
    on, off = (
        load(folder, replace(x, kv_cache_memory=10**6, max_model_len=500)).core for x in (AUTO, OFF)
    )
    assert on.speculator.head
    assert on.scheduler.cache.pool.size < 0.6 * off.scheduler.cache.pool.size


def test_a_context_that_fits_only_without_the_head_is_not_refused(published, caplog):
    options = replace(AUTO, kv_cache_memory=10**6, max_model_len=1500)
    assert not load(published(qwen3_5.DENSE), options).core.speculator.head
    assert "without its draft head, for lack of memory" in caplog.text

    _, last = plan(published(qwen3_5.DENSE), 2, kv_cache_memory=10**6, max_model_len=1500)
    part = Checkpoint.open(published(qwen3_5.DENSE), last.layers)
    capacity = load_stage(part, options, lambda _: SoleTurn(), last.capacity).backend.capacity
    assert capacity.num_tokens >= 1500
    assert not capacity.has_draft_head


@pytest.mark.parametrize(
    ("change", "has_head", "warning"),
    [
        (lambda name, x: None, False, ""),
        (lambda name, x: (f"model.{name}", x), True, ""),
        (lambda name, x: None if "k_proj" in name else (name, x), False, "lack mtp.layers.0"),
        (lambda name, x: (name, x.T if "fc" in name else x), False, "mtp.fc.weight has the shape"),
        (lambda name, x: (name, x * np.nan), True, ""),
        (lambda name, x: (name, x * np.inf if "v_proj" in name else x), True, ""),
    ],
    ids=["absent", "nested", "incomplete", "misshapen", "NaN", "infinite"],
)
def test_whatever_the_head_is_the_reply_is_the_same(
    tmp_path, published, caplog, change, has_head, warning
):
    loaded = load(with_head(change).write(tmp_path), AUTO)
    assert bool(loaded.core.speculator.head) == has_head
    assert reply(loaded)[0] == reply(load(published(qwen3_5.PREDICTING), OFF))[0]
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([], MIN_SCORED_TOKENS),
        ([5, 100_000], 100_001),
        ([240_000, *300 * [90_000], 240_000, 240_000], 90_001),
    ],
)
def test_the_ids_that_are_scored_cover_all_but_the_rarest_of_the_reply(output, expected):
    sequence = Sequence("", 9 * [248_000], Urgency())
    sequence.tokens += output
    assert ids_to_score(sequence) == expected
