import asyncio
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from headway.backends.cpu.memory import (
    WORKING_MEMORY,
    cache_layout,
    explained_refusals,
    plan_capacity,
)
from headway.backends.interface import BackendOptions
from headway.checkpoints import Checkpoint
from headway.engine import async_engine
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.exceptions import OutOfMemoryError
from headway.llm import LLM, SamplingParams
from headway.models.blocks.attention import Attention
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.blocks.recurrent import DeltaRule
from headway.models.spec import LayerSpec, ModelSpec
from headway.scheduling.tokens.conversations import RECENT_FIRST_TURNS
from headway.scheduling.tokens.pages import UNTRIMMED_SLOTS
from headway.urgency import Urgency
from tests.backends.cpu.passes import open_backend
from tests.published import qwen3_5
from tests.runtime.conftest import eventually
from tests.tiny import write_checkpoint

GIB = 1 << 30


@pytest.mark.parametrize(
    ("asked", "available", "cause"),
    [
        (None, GIB, "the model needs 2.13 GiB of memory and 1.00 GiB is available"),
        (4 * GIB, 4 * GIB, "kv_cache_memory is 4.00 GiB, but only 1.88 GiB is left"),
        (100, 4 * GIB, "less than one page"),
    ],
)
def test_too_little_memory_is_named(tiny_model, asked, available, cause):
    spec, options = Checkpoint.open(tiny_model).spec, BackendOptions(2048, 8, asked, 400)
    with pytest.raises(OutOfMemoryError, match=cause):
        plan_capacity(spec, options, weights=2 * GIB, available=available)


def test_a_model_that_fits_only_in_int8_is_told_so(tiny_model, monkeypatch):
    checkpoint = Checkpoint.open(tiny_model)
    room = WORKING_MEMORY + checkpoint.weights.nbytes * 3 // 4
    monkeypatch.setattr("headway.backends.cpu.backend.available_memory", lambda: room)
    with pytest.raises(OutOfMemoryError, match="use int8"):
        open_backend(checkpoint)
    assert open_backend(checkpoint.as_int8()).description.endswith(", int8")


def test_scratch_beyond_what_the_plan_set_aside_is_counted(tmp_path, monkeypatch):
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, intermediate_size=4096))
    room = checkpoint.weights.nbytes + WORKING_MEMORY + (4 << 20)
    monkeypatch.setattr("headway.backends.cpu.backend.available_memory", lambda: room)
    open_backend(checkpoint, max_num_seqs=512)
    with pytest.raises(OutOfMemoryError, match="lower kv_cache_memory, max_num_seqs"):
        open_backend(checkpoint, max_num_seqs=4096)


def plan_hybrid(left, asked=None, layers=range(64), max_model_len=262_144):
    """For Qwen3.5-27B's shape, whose state takes 150 MiB. Returns the capacity and its bytes."""
    sizes = {"key_heads": 16, "value_heads": 48, "key_dim": 128, "value_dim": 128}
    mixers = [DeltaRule(**sizes, taps=4, norm=RMSNorm(1e-6))] * 3
    mixers.append(Attention(heads=24, kv_heads=4, head_dim=256, scale=1))
    stage = tuple(LayerSpec(mixers[index % 4], Dense(64, "silu")) for index in layers)
    spec = ModelSpec(vocab_size=400, hidden_size=64, max_len=1, embedding=None, layers=stage)
    options = BackendOptions(max_model_len, 64, asked, 400)
    capacity = plan_capacity(spec, options, weights=0, available=left + WORKING_MEMORY)
    return capacity, cache_layout(stage, "auto").bytes_of(capacity)


@pytest.mark.parametrize("max_model_len", [512, 262_144])
@pytest.mark.parametrize(("left", "slots"), [(GIB, 2), (12 * GIB, 20), (40 * GIB, 68)])
def test_large_slots_take_up_to_twice_the_usual_share_to_run_16_sequences(
    left, slots, max_model_len
):
    capacity, size = plan_hybrid(left, max_model_len=max_model_len)
    assert capacity.num_state_slots == slots
    assert size <= left / 2


def test_two_slots_that_take_half_of_what_is_left_leave_a_useful_context():
    capacity, size = plan_hybrid(GIB // 2)
    assert capacity.num_state_slots == 2
    assert capacity.num_tokens > 800
    assert size < 0.7 * GIB // 2


def test_a_stage_without_attention_spends_its_budget_on_slots():
    capacity, _ = plan_hybrid(8 * GIB, layers=range(3))
    assert capacity.max_running(64) == 64
    assert capacity.num_tokens >= 262_144


def test_a_budget_without_room_for_the_state_of_one_sequence_is_named():
    with pytest.raises(OutOfMemoryError, match="two copies of the model's recurrent state"):
        plan_hybrid(8 * GIB, asked=GIB // 4)


def test_a_refusal_without_a_message_is_given_one():
    with pytest.raises(OutOfMemoryError, match=r"\(no memory\)"), explained_refusals():
        raise MemoryError


def test_a_cache_in_int8_holds_nearly_twice_the_tokens_and_says_so(tmp_path):
    model = write_checkpoint(tmp_path, head_dim=64)
    options = EngineOptions(device="cpu", kv_cache_memory=66 * 33_280, speculation="off")
    assert load(model, options).description.endswith("KV cache 1,056 tokens")
    int8 = load(model, replace(options, kv_cache_dtype="int8"))
    assert int8.description.endswith("KV cache 2,080 tokens in int8")


def test_sliding_layers_leave_their_share_of_the_cache_to_the_others(tmp_path):
    layer_page = 16 * 2 * 2 * (16 + 1) * 2  # tokens, K and V, heads, head_dim and a scale, int16
    options = {"max_model_len": 2048, "kv_cache_memory": 1000 * 4 * layer_page}
    full = open_backend(write_checkpoint(tmp_path / "full"), **options).capacity
    three_slide = write_checkpoint(tmp_path / "mixed", "gemma3_text", sliding_window_pattern=4)
    mixed = open_backend(three_slide, **options).capacity
    assert (full.num_pages, full.num_window_pages) == (1000, 0)
    assert mixed.num_pages > 1500
    assert mixed.num_pages + 3 * mixed.num_window_pages <= 4000


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_reply_far_longer_than_the_window_pool_is_the_same_as_with_every_page_kept(
    tmp_path, family, monkeypatch
):
    model, prompt = write_checkpoint(tmp_path, family), [5 + n % 300 for n in range(1700)]
    params = SamplingParams(max_tokens=100, seed=0, ignore_eos=True, logprobs=2)

    def reply(change):
        def planned(*arguments, **keywords):
            return change(plan_capacity(*arguments, **keywords))

        monkeypatch.setattr("headway.backends.cpu.backend.plan_capacity", planned)
        return LLM(model, device="cpu").generate(prompt, params)[0].outputs[0].logprobs

    # Without a window, the scheduler frees nothing and every layer uses the one page table.
    kept = reply(lambda capacity: replace(capacity, window=0, num_window_pages=capacity.num_pages))
    assert reply(lambda capacity: replace(capacity, num_window_pages=40)) == kept


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere freed memory may keep its values")
def test_an_idle_engine_gives_back_free_slots_and_keeps_its_snapshots(published, monkeypatch):
    case = qwen3_5.DENSE.changed("wide", linear_key_head_dim=64, linear_value_head_dim=48)
    model = load(published(case), EngineOptions(device="cpu"))
    pool, layers = model.core.scheduler.cache.slots.pool, model.core._pipeline._stage.backend._slots
    params = SamplingParams(max_tokens=20, seed=0, logprobs=1, ignore_eos=True)

    def slots_in_memory():
        """Trimmed memory reads as zeros. A slot's ends may share pages with its neighbours."""
        return max(np.count_nonzero(each[:, each.shape[1] // 2]) for each in layers)

    async def burst():
        """Each request's deltas."""
        ask = model.input_processor.requests
        requests = [ask([token] * 100, params, Urgency())[0] for token in range(4, 28)]
        replies = {request.id: [] for request in requests}
        with engine.submit(requests) as collector:
            while deltas := await collector.get():
                for delta in deltas:
                    replies[delta.request_id].append(delta)
        return list(replies.values())

    assert slots_in_memory() == 0, "calibration gives its slots back"
    monkeypatch.setattr(async_engine, "TRIM_AFTER_SECONDS", 0)
    with closing(async_engine.AsyncEngine(model)) as engine:
        first = asyncio.run(burst())
        assert pool._untouched >= 2 * len(first) == 48
        eventually(lambda: slots_in_memory() <= pool.idle + UNTRIMMED_SLOTS <= 32)
        again = asyncio.run(burst())
    for before, after in zip(first, again, strict=True):
        assert [delta.logprobs for delta in after] == [delta.logprobs for delta in before]
    assert sum(deltas[0].cached_tokens == 96 for deltas in again) >= RECENT_FIRST_TURNS
