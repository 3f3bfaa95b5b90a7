"""A model of transformers under the scheduler must give what `generate` gives it alone."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from headway.llm import LLM, SamplingParams, StructuredOutputsParams
from headway.scheduling.tokens.sequence import Status
from tests.backends.torch.driver import random_tokens
from tests.reference import reference_logprobs, reference_model
from tests.tiny import NUM_TOKENS, update_json, write_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
ALWAYS_LACKS = "steps that mix priority classes, batch invariance, int8 and stages."

reference = cache(reference_model)


def assert_generated(folder, output):
    prompt = torch.tensor([list(output.prompt_token_ids)])
    expected = reference(folder).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=GREEDY.max_tokens,
        eos_token_id=None,
        suppress_tokens=list(range(NUM_TOKENS, NUM_TOKENS + 16)),
    )
    assert output.outputs[0].token_ids == expected[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("model_type", "lacks"),
    [
        ("gpt2", ""),
        ("mixtral", ""),
        ("gemma2", ""),
        ("qwen3_next", "the prefix cache, "),
        ("mamba", "the prefix cache, fast prefill of long prompts, "),
        ("minimax", "the prefix cache, batched decodes, "),
        ("openai-gpt", "a KV cache, the prefix cache, batched decodes, "),
    ],
)
def test_a_batch_of_mixed_lengths_is_right(tiny_architecture, caplog, model_type, lacks):
    folder = tiny_architecture(model_type)
    with patch("headway.backends.transformers.backend.MAX_STEP_ROWS", 16):
        llm = LLM(folder, max_num_seqs=3)
    assert [record.message for record in caplog.records if record.name.startswith("headway")] == [
        f"{folder} runs through transformers, because the architecture '{model_type}' is not "
        f"built in. It is slower, and lacks {lacks}{ALWAYS_LACKS}"
    ]
    for output in llm.generate([random_tokens(n, seed=n) for n in (1, 9, 37, 16)], GREEDY):
        assert_generated(folder, output)


@pytest.mark.parametrize(("model_type", "memory"), [("gpt2", 57_344), ("qwen3_next", 36_864)])
def test_an_urgent_request_takes_the_pages_of_bulk_ones(tiny_architecture, model_type, memory):
    """The cache has 7 pages of 16 tokens, or 3 of 48."""
    engine = LLM(
        folder := tiny_architecture(model_type), kv_cache_memory=memory, starvation_share=0
    ).engine
    bulk = [engine.add_request(random_tokens(5, i), GREEDY, priority="bulk") for i in range(3)]
    for _ in range(3):
        engine.step()
    engine.abort_request(bulk.pop(0))
    urgent = engine.add_request(random_tokens(100, 9), GREEDY, priority="interactive")
    outputs, emptied = {}, False
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step() if output.finished}
        emptied |= any(
            each.status is Status.PREEMPTED and each.max_computed > each.computed
            for each in engine.waiting.values()
        )
    assert emptied
    assert [id for id in outputs if id in (urgent, *bulk)] == [urgent, *bulk]
    for request_id in (urgent, *bulk):
        assert_generated(folder, outputs[request_id])


def test_a_cache_hit_changes_nothing(tiny_architecture):
    llm, prefix = LLM(folder := tiny_architecture("mixtral")), random_tokens(34)
    llm.generate([*prefix, 5], GREEDY)
    (output,) = llm.generate([*prefix, 6], GREEDY)
    assert output.num_cached_tokens == 32
    assert_generated(folder, output)


@pytest.mark.parametrize("model_type", ["gpt2", "mamba"])
def test_logprobs_are_the_models_own(tiny_architecture, model_type):
    folder, prompt = tiny_architecture(model_type), random_tokens(50)
    params = SamplingParams(max_tokens=3, ignore_eos=True, logprobs=2, prompt_logprobs=2, seed=0)
    with patch("headway.backends.transformers.backend.MAX_STEP_ROWS", 40):
        (output,) = LLM(folder, max_num_seqs=2).generate(prompt, params)
    tokens = prompt + output.outputs[0].token_ids
    entries = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    expected = reference_logprobs(folder, tokens)[:-1, :NUM_TOKENS]
    for entry, token, row in zip(entries, tokens[1:], expected, strict=True):
        assert entry.keys() == {token, *np.argsort(row)[-2:]}
        assert [each.logprob for each in entry.values()] == pytest.approx(row[[*entry]], abs=1e-3)


def test_draws_are_those_of_the_c_kernels(tmp_path):
    """A RoPE type that is not built in, but changes nothing this early, sends a Llama each way."""
    built_in = LLM(write_checkpoint(tmp_path, dtype="float32", num_hidden_layers=1), device="cpu")
    update_json(tmp_path / "config.json", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    settings = [
        {},
        {"temperature": 1e-30},
        {"temperature": 2, "top_k": 5},
        {"temperature": 2, "top_p": 0.6, "min_p": 0.02},
        {"repetition_penalty": 3, "frequency_penalty": 1, "logit_bias": {7: 9}},
        {"structured_outputs": StructuredOutputsParams(regex="[0-9]{3} [a-z]+")},
    ]
    params = [SamplingParams(seed=i, max_tokens=5, **each) for i, each in enumerate(settings)]
    prompts = [random_tokens(3 + index, index) for index in range(len(params))]
    from_kernels, from_transformers = (
        [output.outputs[0].token_ids for output in llm.generate(prompts, params)]
        for llm in (built_in, LLM(tmp_path))
    )
    assert from_transformers == from_kernels


def test_a_built_in_family_with_only_the_older_tokenizer_files_falls_back(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, "qwen3")
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    update_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")

    (output,) = LLM(folder, device="cpu", max_model_len=64).generate(["one two three"], GREEDY)

    assert_generated(folder, output)
    assert "a tokenizer without tokenizer.json is not built in" in caplog.text
