"""Plans for a model's stages, run in one process: they agree on a capacity, and change no bit."""

import pytest

from headway.backends.cpu.memory import cache_layout
from headway.checkpoints import Checkpoint
from headway.device.turn import SoleTurn
from headway.engine.loading import assemble, load, load_stage
from headway.engine.options import EngineOptions
from headway.engine.pipeline import LocalPipeline
from headway.hosting.split.planning import plan_stages
from headway.llm import SamplingParams
from headway.scheduling.tokens.limits import BackendCapacity
from tests.drafting import replies
from tests.published import distinct_cases, qwen3_5

FREE = {"node": 8 << 30}
CPU = EngineOptions(device="cpu")


def plan(folder, count, **settings):
    return plan_stages("", folder, count, 1, {"device": "cpu", **settings}, FREE, False)


class Chain(LocalPipeline):
    """Takes each step through all the stages at once."""

    def __init__(self, stages):
        super().__init__(stages[0])
        self.capacity = BackendCapacity.of_stages([stage.backend.capacity for stage in stages])
        self._later = stages[1:]

    def start(self, new_steps, active_steps):
        super().start(new_steps, active_steps)
        self._active_steps = active_steps

    def run(self):
        ended = self._stage.advance()
        for stage in self._later:
            stage.receive([ended], self._active_steps)
            ended = stage.advance()
        return [ended]


@pytest.mark.parametrize("case", distinct_cases(), ids=str)
def test_a_model_cut_wherever_it_may_be_gives_the_same_bits(published, case):
    whole = Checkpoint.open(folder := published(case))
    plans = plan(folder, len(whole.spec.cuts) + 1)
    assert [each.layers.start for each in plans] == [0, *whole.spec.cuts]
    with pytest.raises(ValueError, match=f"stages must be at most {len(plans)}"):
        plan(folder, len(plans) + 1)

    stages = [
        load_stage(Checkpoint.open(folder, each.layers), CPU, lambda _: SoleTurn(), each.capacity)
        for each in plans
    ]
    params = SamplingParams(n=2, seed=0, max_tokens=20, logprobs=1, prompt_logprobs=1)
    split, prompt = assemble(whole, CPU, Chain(stages)), [*range(5, 90)]
    assert replies(split, prompt, params) == replies(load(folder, CPU), prompt, params)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kv_cache_memory": 10**6},
        {"max_num_seqs": 1},
        {"kv_cache_memory": 10**7, "kv_cache_dtype": "int8"},
    ],
)
def test_stages_with_different_kinds_of_state_have_the_pools_of_the_whole(published, settings):
    folder = published(qwen3_5.DENSE)
    (capacity,) = {each.capacity for each in plan(folder, 4, **settings)}
    whole = load(folder, EngineOptions(device="cpu", **settings)).core.scheduler.cache
    assert [capacity.num_pages, capacity.num_state_slots] == [pool.size for pool in whole.pools]
    dtype = settings.get("kv_cache_dtype", "auto")
    used = cache_layout(Checkpoint.open(folder).spec.layers, dtype).bytes_of(capacity)
    assert used <= settings.get("kv_cache_memory", FREE["node"] // 2)
