"""A real model's sliding layers keep only their windows, and its replies do not change."""

import numpy as np
import pytest

from headway.llm import LLM, SamplingParams
from tests.tiny import write_checkpoint

PROMPT = np.random.default_rng(0).integers(4, 400, 150).tolist()
PARAMS = SamplingParams(seed=0, max_tokens=60, ignore_eos=True, logprobs=1)


@pytest.mark.parametrize("family", ["gemma3_text", "mistral"])
def test_pages_are_freed_as_the_window_slides(tmp_path, family):
    llm = LLM(write_checkpoint(tmp_path, family), device="cpu")
    windows = llm._driver._core.scheduler.cache.windows
    llm.engine.add_request(PROMPT, PARAMS)
    while llm.engine.has_unfinished_requests():
        for sequence in llm.engine.running.values():
            if sequence.is_decoding:
                assert len(sequence.pages) >= 10
                assert windows.pool.size - windows.pool.unheld == 3
        outputs = llm.engine.step()

    # The next turn reads a window from the prefix cache, and another tenant computes it all.
    turn = [*PROMPT, *outputs[0].outputs[0].token_ids, 5, 6, 7]
    hit, missed = (llm.generate(turn, PARAMS, tenant=tenant)[0] for tenant in (None, "other"))
    assert (hit.num_cached_tokens, missed.num_cached_tokens) == (208, 0)
    assert hit.outputs == missed.outputs
