"""The Python API, as a program uses it."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import headway
from headway.backends.cpu.backend import CpuPass
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.engine.pipeline import LocalPipeline
from headway.exceptions import (
    CheckpointError,
    DeadlineExceeded,
    EngineError,
    InvalidRequest,
    OutOfMemoryError,
)
from headway.llm import LLM, RequestStatus, SamplingParams
from headway.scheduling.tokens.scheduler import TokenScheduler
from tests.published import all_cases, distinct_cases

HELLO = [{"role": "user", "content": "Hello"}]


def fixed(max_tokens, **changes):
    return SamplingParams(**{"max_tokens": max_tokens, "ignore_eos": True, "seed": 3} | changes)


@pytest.fixture
def llm(tiny_model):
    return LLM(tiny_model, device="cpu", max_num_seqs=4)


def pools(engine):
    return len(engine.running), len(engine.waiting), len(engine.finished)


def test_a_real_model_answers_and_ends_its_turn(real_model):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = LLM(real_model).chat(question, SamplingParams(temperature=0, max_tokens=200))
    assert "Paris" in output.outputs[0].text
    assert output.outputs[0].finish_reason == "stop"


def test_one_prompt_or_many_as_text_or_ids(llm):
    (text,) = llm.generate("Hello world", fixed(8))
    (ids,) = llm.generate(text.prompt_token_ids, fixed(8))
    many = llm.generate(["The tide", text.prompt_token_ids], [fixed(2), fixed(8)])
    assert text.outputs == ids.outputs == many[1].outputs
    assert (many[0].prompt, len(many[0].outputs[0].token_ids)) == ("The tide", 2)
    assert llm.generate([]) == []


def test_choices_differ_from_each_other_and_repeat_with_the_seed(llm):
    first, second = llm.chat([HELLO, HELLO], fixed(12, n=6))
    assert first.outputs == second.outputs
    assert len({tuple(choice.token_ids) for choice in first.outputs}) == 6


@pytest.mark.parametrize("prompt", ["Hello", HELLO])
def test_a_stream_adds_up_to_the_whole_reply(llm, prompt):
    whole = (llm.generate if prompt == "Hello" else llm.chat)(prompt, fixed(60))[0].outputs[0]
    pieces = list(llm.stream(prompt, fixed(60)))
    assert "".join(piece.outputs[0].text for piece in pieces) == whole.text
    assert [piece.outputs[0].finish_reason for piece in pieces] == [None] * 59 + ["length"]
    assert [piece.finished for piece in pieces] == [False] * 59 + [True]


def test_leaving_a_stream_frees_its_slot(llm):
    stream = llm.stream("Hello", fixed(1000))
    next(stream)
    stream.close()
    assert [s.status for s in llm.engine.finished.values()] == [RequestStatus.ABORTED]
    assert llm.engine.step() == []


def test_a_stop_id_ends_the_reply_and_adds_no_text(llm):
    tokens = llm.generate("Hello", fixed(9))[0].outputs[0].token_ids
    stop = tokens.index(tokens[5])
    stopped = llm.generate("Hello", fixed(9, stop_token_ids=[tokens[5]]))[0].outputs[0]
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[: stop + 1], "stop")
    assert stopped.text == llm.generate("Hello", fixed(stop))[0].outputs[0].text


@pytest.mark.parametrize("length", [1, 2, 16, 700])
def test_a_prompt_can_be_scored_without_generating(llm, length):
    prompt = [n % 400 for n in range(length)]
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert [list(entry) for entry in output.prompt_logprobs[1:]] == [[id] for id in prompt[1:]]
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "length")


def test_a_reply_may_fill_the_whole_cache(tiny_model):
    llm = LLM(tiny_model, device="cpu", kv_cache_memory="34KiB")
    outputs = llm.generate([[5] * 10, [6] * 63], fixed(None))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [54, 1]
    with pytest.raises(InvalidRequest, match="64 tokens"):
        llm.generate([5] * 65)


def test_one_bad_prompt_is_refused_before_any_work(llm):
    with pytest.raises(InvalidRequest, match="token ids from 0 to 415"):
        llm.generate([[5], [416]])
    assert pools(llm.engine) == (0, 0, 0)


def test_a_deadline_is_inherited_from_the_enclosing_block(llm):
    with headway.urgency(timeout=0), pytest.raises(DeadlineExceeded):
        llm.generate(["Hello"] * 9, timeout=100)
    assert pools(llm.engine) == (0, 0, 9)


def test_an_urgent_thread_takes_a_slot_from_a_bulk_call(llm):
    with ThreadPoolExecutor() as threads:
        bulk = llm.stream("Hello", fixed(300, n=8), priority="bulk")
        pieces = [next(bulk)]
        (urgent,) = threads.submit(llm.generate, "The tide", fixed(5)).result()
        assert list(llm.engine.finished) == [urgent.request_id]

        more = [threads.submit(llm.generate, "The tide", fixed(5)) for _ in range(6)]
        pieces += bulk
        assert [call.result()[0].outputs for call in more] == [urgent.outputs] * 6
    assert len(pieces) == 8 * 300


def test_an_urgent_request_does_not_wait_for_a_flood_to_be_taken_in(tiny_model):
    model = load(tiny_model, EngineOptions(device="cpu"))
    (bulk,) = model.input_processor.requests([5], fixed(9), headway.Urgency(10))
    urgent = model.input_processor.requests([6], fixed(9), headway.Urgency(-10))
    flood = [replace(bulk, id=str(number)) for number in range(5000)]
    model.core.inbox.submit([*flood, *urgent])

    assert [delta.request_id for delta in model.core.step()] == [urgent[0].id]
    assert len(model.core.scheduler.running) + len(model.core.scheduler.waiting) < 20
    model.core.inbox.cancel(request.id for request in [*flood, *urgent])
    model.core.step()
    assert not model.core.has_work


@pytest.mark.parametrize("point", ["add", "plan", "commit", "finish", "refill"])
def test_ctrl_c_at_any_point_spoils_no_other_request(llm, monkeypatch, point):
    expected = llm.generate("Hello", fixed(9))[0].outputs
    llm.engine.add_request("Hello", fixed(9))
    original = getattr(TokenScheduler, point)

    def interrupted(*arguments):
        result = original(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(TokenScheduler, point, interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["The tide"] * 2, [fixed(2), fixed(99)])
    while llm.engine.has_unfinished_requests():
        (output,) = llm.engine.step()
    assert output.outputs == expected
    assert pools(llm.engine) == (0, 0, 4)


def test_a_dict_is_not_taken_for_a_list_of_prompts(llm):
    with pytest.raises(InvalidRequest, match="prompts must be a list"):
        llm.generate({"prompt": "The tide"})


def test_a_request_under_which_stages_keep_dying_is_given_up(tiny_model, monkeypatch):
    engine = LLM(tiny_model).engine
    monkeypatch.setattr(LocalPipeline, "run", lambda self: [])
    monkeypatch.setattr(LocalPipeline, "poll_state_loss", lambda self: True)
    engine.add_request([5], fixed(1))
    (output,) = [output for _ in range(6) for output in engine.step()]
    assert "5 stages died at one place" in str(output.error)


def test_output_that_is_not_finite_fails_its_request_alone(llm, monkeypatch):
    advance = CpuPass.advance

    def poison_the_first_row(self, pause):
        monkeypatch.undo()
        self.activations()[0] = float("nan")
        return advance(self, pause)

    monkeypatch.setattr(CpuPass, "advance", poison_the_first_row)
    bad, good = (llm.engine.add_request(prompt, fixed(1)) for prompt in ([5], [6, 7]))
    errors = {output.request_id: output.error for output in llm.engine.step()}
    assert isinstance(errors[bad], EngineError)
    assert errors[good] is None
    assert llm.engine.finished[bad].status is RequestStatus.FAILED


def test_five_requests_pass_through_four_slots(llm):
    engine = llm.engine
    ids = [engine.add_request([5, 6], fixed(tokens)) for tokens in (2, 2, 9, 9, 9)]
    assert pools(engine) == (4, 1, 0)
    assert engine.waiting[ids[4]].status is RequestStatus.WAITING
    while len(engine.finished) < 2:
        engine.step()
    assert pools(engine) == (3, 0, 2)
    while engine.has_unfinished_requests():
        engine.step()
    assert pools(engine) == (0, 0, 5)
    assert {engine.finished[id].status for id in ids} == {RequestStatus.COMPLETED}


def test_an_aborted_request_gives_what_it_had(llm):
    engine = llm.engine
    id = engine.add_request("Hello", fixed(99, n=2))
    (first,) = engine.step()
    engine.abort_request(id)
    engine.abort_request("unknown")
    assert engine.finished[id].status is RequestStatus.ABORTED
    (last,) = engine.step()
    assert [choice.finish_reason for choice in last.outputs] == ["abort", "abort"]
    assert (first.finished, last.finished) == (False, True)
    assert last.outputs[0].token_ids == first.outputs[0].token_ids
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_num_seqs": 0}, InvalidRequest, "max_num_seqs must be a whole number from 1"),
        ({"max_slowdown": float("nan")}, InvalidRequest, "max_slowdown"),
        ({"max_model_len": 4096}, InvalidRequest, "at most 2048"),
        ({"kv_cache_dtype": "fp8"}, InvalidRequest, 'kv_cache_dtype must be "auto" or "int8"'),
        ({"kv_cache_dtype": "int8", "device": "cuda"}, InvalidRequest, "dtype needs the CPU"),
        ({"kv_cache_memory": "lots"}, InvalidRequest, "kv_cache_memory"),
        ({"kv_cache_memory": "999TiB"}, OutOfMemoryError, "is left after the weights"),
        ({"kv_cache_memory": "34KiB", "max_model_len": 99}, OutOfMemoryError, "holds 64 tokens"),
        ({"dtype": "auto"}, InvalidRequest, "no option dtype; it has max_model_len"),
        ({"speculation": True}, InvalidRequest, 'speculation must be "auto", "on" or "off"'),
        ({"draft_model": 7}, InvalidRequest, "draft_model must be a model's name or path"),
        ({"draft_model": "m", "speculation": "off"}, InvalidRequest, "needs speculation"),
        ({"device": "tpu"}, InvalidRequest, "device must be"),
        ({"device": "cpu,cuda:1", "quantize": "int8"}, InvalidRequest, "quantize needs the CPU"),
    ],
)
def test_a_bad_option_is_named(tiny_model, options, error, cause):
    with pytest.raises(error, match=cause):
        LLM(tiny_model, **{"device": "cpu"} | options)


def test_an_encoder_is_sent_to_the_server(tiny_embedder, tiny_causal_embedder):
    for model in (tiny_embedder, tiny_causal_embedder):
        with pytest.raises(CheckpointError, match="generates no text; use `headway serve`"):
            LLM(model)


def test_a_cpu_engine_never_imports_torch(tiny_model, published):
    program = (
        "import sys; from headway.llm import LLM, SamplingParams;"
        "[LLM(model, device='cpu').generate('Hi', SamplingParams()) for model in sys.argv[1:]];"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    files = [case.gguf for case in all_cases() if case.gguf.exists()]
    models = [tiny_model, *map(published, distinct_cases()), *files]
    assert subprocess.check_output([sys.executable, "-c", program, *models]) == b"[]\n"
