"""Whatever happens, no page is leaked or shared wrongly, and no request is lost or stuck.

`Simulation.check` holds the invariants.
"""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from headway.scheduling.tokens.sequence import Status
from tests.scheduling.tokens.simulation import LAYERS, PAGE, Simulation

# Few distinct tokens, so that prefixes are often shared.
prompts = st.builds(
    lambda shared, rest: [0] * shared + rest,
    st.integers(0, 20),
    st.lists(st.integers(0, 1), min_size=1, max_size=20),
)
arrivals = st.tuples(
    st.just("add"),
    prompts,
    st.integers(1, 24),
    st.sampled_from([-10, -1, 0, 0, 1, 10, 10]),
    st.sampled_from("aab"),
    st.sampled_from([None, None, None, 0.1]),
)
events = st.one_of(
    arrivals,
    arrivals,
    st.tuples(st.just("steps"), st.integers(1, 6)),
    st.tuples(st.just("pause"), st.integers(0, LAYERS), st.integers(0, 2)),
    st.tuples(st.sampled_from(["pause"] * 5 + ["lose"]), st.just(LAYERS), st.integers(0, 2)),
    st.tuples(st.just("abort"), st.integers(0, 100)),
)
capacities = st.fixed_dictionaries(
    {
        "max_step_rows": st.sampled_from([6, 16, 512]),
        "can_pause": st.sampled_from([True, True, False]),
        "can_truncate": st.sampled_from([True, True, False]),
        "can_share_prefixes": st.sampled_from([True, True, False]),
    }
)


# Shrinking a case that never ends takes many minutes, and the scripts are short enough to read.
@settings(max_examples=600, phases=[Phase.generate])
@given(
    slots=st.integers(1, 6),
    pages=st.integers(2, 30),
    capacity=capacities,
    shape=st.sampled_from([(1, 1), (1, 1), (2, 1), (2, 2), (3, 3)]),
    starvation_seconds=st.sampled_from([0, 0.05, 10]),
    starvation_share=st.sampled_from([0.05, 0.5]),
    script=st.lists(events, min_size=10, max_size=60),
)
def test_every_request_that_fits_ends_and_frees_its_pages(
    slots, pages, capacity, shape, script, **policy
):
    sim = Simulation(slots, pages, capacity=capacity, stages=shape[0], depth=shape[1], **policy)
    for event in script:
        match event:
            case "add", prompt, max_tokens, priority, tenant, timeout:
                prompt = prompt[: pages * PAGE - 1]
                max_tokens = min(max_tokens, pages * PAGE - len(prompt))
                sim.add(prompt, max_tokens, priority, tenant, timeout)
            case "steps", steps:
                for _ in range(steps):
                    sim.step()
            case "pause", layers, stage:
                sim.step(layers, stage)
            case "lose", _, _:
                sim.lose_state()
            case "abort", choice:
                if live := [*sim.scheduler.waiting.values(), *sim.scheduler.running.values()]:
                    sim.abort(live[choice % len(live)])
    sim.run(limit=5000 * shape[0])

    assert set(sim.scheduler.finished) == set(sim.records)
    assert sim.scheduler.cache.pool.unheld == pages
    assert not sim.scheduler.unfinished_steps
    for record in sim.records.values():
        sequence = record.sequence
        assert sequence.cached_tokens < sequence.prompt_len
        if sequence.status is Status.COMPLETED:
            assert len(record.token_times) == record.max_tokens
        elif sequence.status is Status.FAILED:
            assert sequence.urgency.deadline is not None
