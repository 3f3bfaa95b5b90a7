"""A grammar's worker drafts the tokens that the grammar forces, within a limit on time."""

import signal
from dataclasses import replace
from itertools import count

import pytest

from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.grammars import pool
from headway.engine.grammars.messages import Guess
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.llm import SamplingParams, StructuredOutputsParams
from headway.scheduling.tokens.draft_lengths import DraftBounds
from headway.scheduling.tokens.masks import MaskPlanner
from headway.urgency import Urgency
from tests.drafting import draft_with
from tests.engine import templates
from tests.engine.hard_grammars import AMBIGUOUS, until

BOAT = {
    "properties": {"the harbour": {"type": "string"}, "tide": {"const": "twice a day"}},
    "required": ["the harbour", "tide"],
    "additionalProperties": False,
}
COLOURS = {"type": "array", "items": {"enum": ["red", "blue"]}, "uniqueItems": True, "minItems": 2}
FLAG = {"properties": {"is": COLOURS}, "required": ["is"]}
FUNCTION = Tool("sail", None, BOAT, strict=True)
CUSTOM = Tool("say", None, None, strict=True, grammar='start: "a \\"quick\\" fox\\n" /[0-9]+/')

keys = count(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = templates.write_with_template(tmp_path_factory.mktemp("model"), templates.HERMES)
    return load(folder, EngineOptions(device="cpu", speculation="off"))


def request_for(model, shape, **params):
    """`shape` is a tool, or the fields of a structured output."""
    inputs = model.input_processor
    chat = inputs.chat_prompt([{"role": "user", "content": "Hello"}])
    if isinstance(shape, Tool):
        chat = replace(chat, tool_options=ToolOptions([shape], [shape], True, is_parallel=False))
    else:
        params["structured_outputs"] = StructuredOutputsParams(**shape)
    return inputs.requests(chat, SamplingParams(seed=0, max_tokens=60, **params), Urgency())[0]


def tokens_of(model, text):
    return model.input_processor.tokenize(text, add_special_tokens=False)


def drafter_of(model, shape):
    """A function from a reply's start, and a guess at the rest, to the text of its drafts."""
    matcher = request_for(model, shape).matcher
    worker = matcher.grammars.take(matcher.key(Urgency())) or matcher.relaunch(
        matcher.key(Urgency())
    )
    worker.ask({}, 0)
    until(worker.answer)

    def drafted(start, guess="", confidence=0.9, *, most=99, least_share=0, seconds=60):
        key, tokens = next(keys), tokens_of(model, guess)
        chances = [confidence**n for n in range(1, len(tokens) + 1)]
        guesses = {key: Guess(tokens, chances, DraftBounds(most, least_share))}
        worker.ask({key: tokens_of(model, start)}, 60, guesses, seconds)
        drafts = until(worker.answer).masks[key].drafts
        spell = model.input_processor.tokenizer.token_bytes
        return b"".join(spell(draft.token) for draft in drafts).decode()

    return drafted


@pytest.mark.parametrize(
    ("shape", "start", "forced"),
    [
        ({"json": BOAT}, "{", '"the harbour": "'),
        ({"json": BOAT}, '{"the harbour": "', ""),
        ({"json": BOAT}, '{"the harbour": "x"', ', "tide": "twice a day"'),
        ({"json": FLAG}, '{"is": ["red"', ', "blue"]'),
        ({"choice": ["once upon a time!", "two"]}, "o", "nce upon a time"),
        ({"regex": "[0-9] boats (rise|fall)"}, "7", " boats "),
        (FUNCTION, "<tool_call>", '\n{"name": "sail", "arguments": {"the harbour": "'),
        (CUSTOM, "<tool_call>", '\n{"name": "say", "arguments": {"input": "a \\"quick\\" fox\\n'),
    ],
)
def test_forced_text_is_drafted_up_to_the_token_that_would_end_the_reply(
    model, shape, start, forced
):
    assert drafter_of(model, shape)(start) == forced


def test_a_guess_goes_on_where_it_fits_the_grammar_and_is_likely_enough(model):
    drafted = drafter_of(model, {"regex": "1-[0-9]{3}-[0-9]{3}=[0-9]+"})
    assert drafted("1", "-234-56") == "-234-56"
    assert drafted("1", "-234") == drafted("1", "-234+567") == "-234-"
    assert drafted("1", "+234") == "-"
    assert drafted("1", "-234-567", 0.5) == "-234-"
    assert drafted("1", "-234-567", 0.5, least_share=0.2) == "-2"
    assert drafted("1", "-234-567", most=2) == "-2"


def test_costly_masks_end_a_guess(model):
    drafted = drafter_of(model, {"grammar": AMBIGUOUS})
    assert drafted("z", "z" * 9) == "z" * 9
    assert len(drafted("z" * 99, "z" * 99, seconds=0.0005)) == 1


def reply_and_steps(model, request):
    model.core.add([request])
    steps = []
    while model.core.has_work:
        steps += filter(None, [model.core.step()])
    return [(delta.token, delta.error) for deltas in steps for delta in deltas], len(steps)


@pytest.fixture
def drafting(model, monkeypatch):
    monkeypatch.setattr(MaskPlanner, "draft_seconds", lambda *_: 60)
    monkeypatch.setattr(model.core, "speculator", None)  # so that it is restored
    return model


def test_forced_tokens_save_steps_only_with_speculation(drafting):
    request = request_for(drafting, {"regex": "[0-9]{2} the boats in the harbour rise [0-9]{2}"})
    reply, steps = reply_and_steps(drafting, request)
    assert steps > len(reply) / 2
    draft_with(drafting.core, lambda *_: [])
    drafted_reply, steps = reply_and_steps(drafting, request)
    assert drafted_reply == reply
    assert steps <= 6


def test_a_limit_that_only_a_wrong_draft_passes_does_not_fail_the_reply(drafting, monkeypatch):
    request = request_for(drafting, {"regex": "[0-9]{20}"})
    reply, _ = reply_and_steps(drafting, request)
    ask, deaths = pool.GrammarWorker.ask, []

    def ask_and_overrun_on_drafts(worker, tokens, seconds, guesses, draft_seconds):
        ask(worker, tokens, seconds, guesses, draft_seconds)
        if guesses and worker.has_compiled:
            worker._receive = lambda: signal.SIGPROF
            deaths.append(worker)

    monkeypatch.setattr(pool.GrammarWorker, "ask", ask_and_overrun_on_drafts)
    draft_with(drafting.core, lambda *_: tokens_of(drafting, "7"))
    assert reply_and_steps(drafting, request)[0] == reply
    assert len(deaths) == 1
