"""How a KV budget is divided among the pools."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.state import CacheLayout, FullKV, RecurrentState, SlidingWindowKV

GEMMA_3_1B = [FullKV(512, 1)] * 4 + [SlidingWindowKV(512, 1, window=512)] * 22


def divide(states, budget, max_model_len=32_768, max_num_seqs=64):
    return CacheLayout.of(states, page_size=16, kv_itemsize=2).divide(
        budget,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_step_rows=512,
        max_step_samples=512,
        can_pause=True,
    )


@settings(max_examples=300)
@given(
    full=st.integers(0, 3),
    sliding=st.integers(0, 9),
    recurrent=st.sampled_from([0, 0, 1, 9]),
    window=st.sampled_from([1, 16, 100, 4096]),
    pages=st.integers(1, 50) | st.integers(1, 100_000),
    max_model_len=st.sampled_from([2, 100, 32_768]),
    max_num_seqs=st.sampled_from([1, 64]),
)
def test_the_pools_fit_the_budget_and_sliding_never_costs_tokens(
    full, sliding, recurrent, window, pages, **limits
):
    states = [FullKV(64, 1)] * full + [SlidingWindowKV(64, 1, window)] * sliding
    states = states + [RecurrentState(5000)] * recurrent or [FullKV(64, 1)]
    layout = CacheLayout.of(states, 16, 2)
    capacity = divide(states, budget := layout.bytes_for(pages), **limits)
    assert budget >= layout.bytes_of(capacity)
    assert capacity.num_tokens >= 16 * (1 if recurrent else pages)
    assert (capacity.num_state_slots >= 2) == bool(recurrent)
    assert (capacity.num_window_pages >= 1) == bool(sliding)
    if sliding and not recurrent:
        assert capacity.num_window_pages >= pages // 2
    if not (sliding or recurrent):
        assert capacity.num_pages == pages


def test_full_layers_get_what_sliding_layers_do_not_need():
    capacity = divide(GEMMA_3_1B, 4 << 30)
    assert capacity.num_tokens == (2 << 30) // (4 * 512 * 2)
    assert capacity.num_window_pages >= 64 * capacity.window_pages_per_sequence


def test_sliding_layers_cache_many_short_chats_however_few_run_at_once():
    capacity = divide(GEMMA_3_1B, 1 << 30, max_num_seqs=4)
    assert capacity.num_window_pages == (1 << 29) // (22 * 16 * 512 * 2)


def test_a_model_that_only_slides_has_a_context_longer_than_its_pages():
    capacity = divide([SlidingWindowKV(512, 1, window=512)], 100 * 16 * 512 * 2)
    assert (capacity.num_window_pages, capacity.num_tokens) == (100, 32_768)


def test_stages_agree_on_the_smallest_of_each_pool():
    stages = [
        divide(GEMMA_3_1B[:4], 1 << 28),
        divide(GEMMA_3_1B[2:], 1 << 30),
        divide([*GEMMA_3_1B[-3:], RecurrentState(1 << 20)], 1 << 26),
    ]
    model = BackendCapacity.of_stages(stages)
    assert model.num_pages == stages[1].num_pages
    assert (model.window, model.num_window_pages) == (512, stages[2].num_window_pages)
    assert model.num_state_slots == stages[2].num_state_slots
    assert all(BackendCapacity.of_stages([model, stage]) == model for stage in stages)
    smaller = replace(stages[1], num_window_pages=model.num_window_pages - 1)
    assert BackendCapacity.of_stages([model, smaller]) != model
