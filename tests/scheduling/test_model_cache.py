from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.model_cache import RECENT_SECONDS, CachedModel, ModelCache
from headway.scheduling.slots import class_index

STARVATION_SECONDS = 100


def loaded(cache, priority, now=0, *, keeps=False):
    model = CachedModel("", now)
    cache.use(model, "user", priority, now)
    assert cache.next_load(now)[0] is model
    cache.finish_load(model, 0, failed=False)
    if not keeps:
        cache.release(model, "user", now)
    return model


def victim_of(cache, priority, now):
    cache.use(CachedModel("", now), "newcomer", priority, now)
    return cache.next_load(now)[1]


def test_an_idle_model_leaves_before_one_in_use():
    cache = ModelCache(2, STARVATION_SECONDS)
    loaded(cache, 10, keeps=True)
    idle = loaded(cache, -10)
    assert victim_of(cache, -10, 0) is idle


def test_a_model_that_urgent_work_used_lately_outlasts_a_newer_one():
    for now, leaving in (1, 1), (RECENT_SECONDS + 1, 0):
        cache = ModelCache(2, STARVATION_SECONDS)
        models = loaded(cache, -10), loaded(cache, 10)
        assert victim_of(cache, 10, now) is models[leaving]


def test_starved_loads_take_one_turn_in_each_period():
    cache = ModelCache(2, STARVATION_SECONDS)
    busy = [loaded(cache, -10, keeps=True) for _ in range(2)]
    first, second = CachedModel("", 0), CachedModel("", 0)
    for model in first, second:
        cache.use(model, "bulk", 10, 0)
    assert cache.next_load(STARVATION_SECONDS - 1) is None
    assert cache.next_load(STARVATION_SECONDS) == (first, busy[0])
    cache.finish_load(first, 0, failed=False)
    cache.use(first, "chat", -10, STARVATION_SECONDS)
    assert cache.next_load(2 * STARVATION_SECONDS - 1) is None
    assert cache.next_load(2 * STARVATION_SECONDS)[0] is second


EVENTS = st.tuples(
    st.sampled_from(["use", "use", "release", "finish", "fail"]),
    st.integers(0, 4),
    st.sampled_from([-10, -1, 0, 5, 10]),
)


@given(st.integers(1, 3), st.lists(EVENTS, max_size=60))
def test_loads_keep_the_limit_and_the_order_and_all_end(capacity, events):
    cache = ModelCache(capacity, STARVATION_SECONDS)
    models, loading, ready = {}, set(), set()

    def start_loads():
        while load := cache.next_load(0):
            model, victim = load
            assert all(model.priority <= other.priority for other in cache.waiting)
            assert all(class_index(model.priority) < class_index(o.priority) for o in loading)
            if victim:
                assert not victim.users_above(model.priority)
                ready.remove(victim)
            loading.add(model)
            assert len(loading) + len(ready) <= capacity

    def finish(model, *, failed=False):
        cache.finish_load(model, 1, failed=failed)
        loading.remove(model)
        if not failed:
            ready.add(model)

    for event, id, priority in events:
        if (model := models.get(id)) not in {*loading, *ready, *cache.waiting}:
            model = models[id] = CachedModel(str(id % 2), 0)
        if event == "use":
            cache.use(model, priority, priority, 0)
        elif event == "release":
            cache.release(model, priority, 0)
        elif model in loading:
            finish(model, failed=event == "fail")
        start_loads()
    while loading or cache.waiting:
        for model in list(loading):
            finish(model)
        for model in ready:
            for user in list(model.users):
                cache.release(model, user, 0)
        start_loads()
        assert loading or not cache.waiting
