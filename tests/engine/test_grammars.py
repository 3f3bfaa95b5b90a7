"""Grammars run in processes of their own, so that no input can harm the engine."""

import multiprocessing
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest

from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.grammars import masks, pool
from headway.exceptions import DeadlineExceeded, InvalidRequest
from headway.llm import LLM, SamplingParams, StructuredOutputsParams
from headway.urgency import Urgency
from tests.engine.hard_grammars import (
    AMBIGUOUS,
    ENDLESS,
    busy_worker,
    chain_of_references,
    cpu_seconds_at_end,
    is_gone,
    launchers,
    until,
)

DIGITS = "[0-9]{40}"


def shaped(n=1, max_tokens=60, **shape):
    shape = StructuredOutputsParams(**shape)
    return SamplingParams(n=n, seed=1, max_tokens=max_tokens, structured_outputs=shape)


def text(llm, params, **urgency):
    return llm.generate("Hello", params, use_tqdm=False, **urgency)[0].outputs[0].text


@pytest.fixture(scope="module")
def others():
    """The launchers of other tests' models."""
    return launchers()


@pytest.fixture(scope="module")
def llm(tiny_model, others):
    return LLM(tiny_model)


@pytest.fixture(scope="module")
def digits(llm):
    return text(llm, shaped(regex=DIGITS))


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"json": chain_of_references()}, "nests too deeply"),
        ({"grammar": ENDLESS.replace(" ::=", ":").replace("root", "start")}, "nests too deeply"),
        ({"regex": "b?" * 30_000}, "more than 512 MiB of memory"),
    ],
    ids=["references", "rules", "memory"],
)
def test_a_grammar_that_overruns_is_refused_and_a_stream_goes_on(llm, digits, shape, cause):
    stream = llm.stream("Hello", shaped(regex=DIGITS))
    first = next(stream)
    with pytest.raises(InvalidRequest, match=cause) as raised:
        text(llm, shaped(**shape))
    assert raised.value.field == "structured_outputs"
    assert "".join(each.outputs[0].text for each in [first, *stream]) == digits


def test_a_tools_schema_has_the_same_limits(llm):
    tools = [Tool("f", None, chain_of_references(), strict=False)]
    tool_options = ToolOptions(tools, tools, is_required=True, is_parallel=False)
    chat = replace(
        llm._input_processor.chat_prompt([{"role": "user", "content": "Hi"}]),
        tool_options=tool_options,
    )
    with pytest.raises(InvalidRequest, match="tools cannot be followed: it nests too deeply"):
        llm._input_processor.requests(chat, SamplingParams(), Urgency())


def test_a_compile_ends_at_its_limit_or_its_deadline(llm, monkeypatch):
    with pytest.raises(DeadlineExceeded, match="before the grammar compiled"):
        text(llm, shaped(grammar=ENDLESS), timeout=0.05)
    monkeypatch.setattr(pool, "COMPILE_SECONDS", 0.1)
    with pytest.raises(InvalidRequest, match=r"more than 0\.1 s to compile"):
        text(llm, shaped(grammar=ENDLESS))


def test_one_mask_has_a_limit(llm, monkeypatch):
    monkeypatch.setattr(pool, "MASK_SECONDS", 0.002)
    (letter,) = llm._input_processor.tokenize("a", add_special_tokens=False)
    params = replace(shaped(grammar=AMBIGUOUS, max_tokens=500), logit_bias={letter: 100})
    with pytest.raises(InvalidRequest, match=r"mask takes more than 0\.002 s"):
        text(llm, params, tenant="limited")


def test_the_grammars_in_use_share_a_limit_on_memory(llm, monkeypatch):
    monkeypatch.setattr(masks, "ORDINARY_BYTES", -1)
    monkeypatch.setattr(masks, "ACTIVE_BYTES", 0)
    with pytest.raises(InvalidRequest, match="it is the largest"):
        text(llm, shaped(regex=DIGITS), tenant="large")


@pytest.mark.parametrize("rival", [Urgency(10), Urgency(tenant="other"), Urgency()])
@pytest.mark.parametrize("params", [SamplingParams(ignore_eos=True), shaped(regex=DIGITS)])
def test_slow_masks_hold_up_no_other_reply(llm, rival, params):
    """A reply that resumes has many tokens of the ambiguous grammar to catch up with."""
    alone = text(llm, params := replace(params, seed=1))
    past = llm._input_processor.tokenize("a", add_special_tokens=False) * 1000
    slow = llm._input_processor.requests("Hello", shaped(8, 1500, grammar=AMBIGUOUS), rival)
    with llm._driver.exclusive() as core:
        core.add(replace(request, output=past) for request in slow)
    llm.engine.step()
    assert text(llm, params) == alone
    assert {request.id for request in slow} <= llm.engine.running.keys()

    with llm._driver.exclusive() as core:
        core.abort(request.id for request in slow)
    llm.engine.step()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["workers", "launcher"])
def test_a_reply_outlasts_its_grammars_processes(llm, others, digits, victim, number):
    stream = llm.stream("Hello", shaped(regex=DIGITS))
    outputs = [next(stream) for _ in range(5)]
    (launcher,) = launchers() - others
    workers = launcher.children()
    for each in workers if victim == "workers" else [launcher]:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)
    until(lambda: all(map(is_gone, workers)))
    assert "".join(each.outputs[0].text for each in [*outputs, *stream]) == digits


def test_they_ignore_the_signals_that_stop_a_server(llm, others, digits):
    stream = llm.stream("Hello", shaped(regex=DIGITS), tenant="draining")
    outputs = [next(stream) for _ in range(5)]
    (launcher,) = launchers() - others
    family = [launcher, max(launcher.children(), key=lambda each: (each.create_time(), each.pid))]
    for each in family:
        each.send_signal(signal.SIGTERM)
        each.send_signal(signal.SIGINT)
    assert "".join(each.outputs[0].text for each in [*outputs, *stream]) == digits
    assert not any(map(is_gone, family))


def test_they_end_with_their_parent_even_in_mid_compile(tiny_model):
    program = f"""
from headway.llm import *
from tests.engine.hard_grammars import ENDLESS
shape = StructuredOutputsParams(grammar=ENDLESS)
LLM({str(tiny_model)!r}).generate("Hi", SamplingParams(structured_outputs=shape))"""
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            worker = until(lambda: busy_worker(parent.pid))
            launcher = worker.parent()
        finally:
            parent.kill()
    until(lambda: is_gone(launcher))
    assert cpu_seconds_at_end(worker) < pool.COMPILE_SECONDS / 2


def test_a_fork_leaves_its_parents_workers_alone(llm, digits):
    """The engine still has the worker of a stream that was left, until its next step."""
    stream = llm.stream("Hello", shaped(regex=DIGITS))
    next(stream)
    stream.close()
    (worker,) = (group.worker for group in llm._driver._core._masks._groups.values())

    def child():
        assert worker._socket.recv(1) == b""
        text(llm, shaped(regex="new"))
        assert text(llm, shaped(regex=DIGITS)) == digits

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert text(llm, shaped(regex=DIGITS)) == digits


def test_a_launcher_works_in_an_unusual_program_and_ends_with_its_model(llm, monkeypatch, request):
    without_linux = """import resource
from headway.engine.grammars import worker
def refuse(*_): raise OSError
worker._LIBC, worker.Path, resource.setrlimit = object(), refuse, refuse
main()"""
    monkeypatch.setattr(pool, "_BOOT", pool._BOOT.removesuffix("main()") + without_linux)
    monkeypatch.setattr(sys, "executable", sys._base_executable)  # only sys.path has the packages
    request.addfinalizer(partial(socket.setdefaulttimeout, socket.getdefaulttimeout()))
    socket.setdefaulttimeout(60)

    before, grammars = launchers(), pool.GrammarPool(llm._input_processor.tokenizer, [])
    matcher = grammars.matcher(None, StructuredOutputsParams(regex=DIGITS), Urgency())
    worker = grammars.take(matcher.key(Urgency()))
    worker.ask({1: llm._input_processor.tokenize("7", add_special_tokens=False)}, 1)
    assert until(worker.answer).masks[1].allowed

    (launcher,) = launchers() - before
    del grammars, matcher
    until(lambda: is_gone(launcher))


def test_a_launcher_that_is_stopped_as_it_starts_is_given_up(monkeypatch):
    monkeypatch.setattr(pool, "_BOOT", f"import os; os.kill(os.getpid(), {signal.SIGSTOP})")
    launcher = pool.GrammarLauncher(lambda: bytes(2**21))  # more than a pipe holds
    with launcher.launch() as connection:
        connection.settimeout(60)
        assert connection.recv(1) == b""


def test_worse_classes_have_less_of_the_cpu(llm, others):
    def niceness(priority):
        text(llm, shaped(regex=f"{priority}"), priority=priority)
        (launcher,) = launchers() - others
        return max(launcher.children(), key=lambda each: (each.create_time(), each.pid)).nice()

    own = psutil.Process().nice()
    assert [niceness(each) for each in (-1, 0, 1)] == [min(own + n, 19) for n in (0, 5, 19)]


def test_a_reply_that_gets_a_donation_while_it_awaits_a_mask_loses_no_token(
    llm, digits, monkeypatch
):
    (request,) = llm._input_processor.requests(
        "Hello", shaped(regex=DIGITS), Urgency(10, tenant="new")
    )
    deltas = []
    with llm._driver.exclusive() as core:
        core.add([request])
        while len(deltas) < 3:
            deltas += core.step()
        with monkeypatch.context() as patch:
            patch.setattr(masks, "wait", lambda workers, seconds: [])  # no answer is ready
            while not core.scheduler.running[request.id].awaits_mask:
                deltas += core.step()
        core.inbox.donate([request.id], -10)
        while core.has_work:
            deltas += core.step()
    assert "".join(delta.text for delta in deltas) == digits
