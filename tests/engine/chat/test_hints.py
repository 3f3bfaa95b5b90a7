"""On models with windows or recurrent state, a chat's later prompts reuse all but their tails."""

from itertools import takewhile

import pytest

from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.llm import SamplingParams
from headway.urgency import Urgency
from tests.engine import templates
from tests.published import qwen3_5
from tests.tiny import CHATML, update_json, write_checkpoint

PAGE = 16
SYSTEM = {"role": "system", "content": "The tide comes in twice a day. " * 20}
WEATHER = [Tool("weather", None, {"type": "object"}, strict=False)]
TOOLS = ToolOptions(WEATHER, WEATHER, is_required=False, is_parallel=False)


def user(word):
    """Long, so that only a hint can put a snapshot near its start."""
    return {"role": "user", "content": f"{word} boats rise in the harbour. " * 12}


class Chats:
    """Checks that each prompt reuses the pages that it shares with an earlier prompt and reply."""

    def __init__(self, folder, **settings):
        self.loaded = load(folder, EngineOptions(device="cpu"))
        self.settings, self.earlier = settings, []

    def ask(self, messages):
        """Returns the reply. It repeats one letter, so its text has the same tokens again."""
        inputs = self.loaded.input_processor
        prompt, (letter,) = inputs.chat_prompt(messages, **self.settings), inputs.tokenize("Z")
        params = SamplingParams(max_tokens=70, logit_bias={letter: 100})
        deltas = self._run(inputs.requests(prompt, params, Urgency()))

        shared = max((_shared(prompt.tokens[:-1], each) for each in self.earlier), default=0)
        assert shared - 2 * PAGE < deltas[0].cached_tokens <= shared
        self.earlier.append([*prompt.tokens, *(delta.token for delta in deltas)])
        self._sweep()
        return {"role": "assistant", "content": "".join(delta.text for delta in deltas)}

    def _run(self, requests):
        core, deltas = self.loaded.core, []
        core.add(requests)
        while core.has_work:
            deltas += core.step()
        return deltas

    def _sweep(self):
        """Evicts what the cache has only by chance, as other traffic would."""
        for manager in self.loaded.core.scheduler.cache.bounded:
            for page in list(manager.pool._idle[True]):
                manager.pool.discard(page)


def _shared(first, second):
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


def converse(chats):
    history = [SYSTEM]
    for word in ("One", "Two", "Three"):
        history += [user(word)]
        history += [chats.ask(history)]
    chats.ask(history[:-1])  # regenerated
    chats.ask([*history[:-2], user("Edited")])
    chats.ask([SYSTEM, user("Another")])


def call_tools(chats):
    history = [SYSTEM, user("One")]
    call = {"id": "1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    for _ in range(3):
        thought = chats.ask(history)["content"]
        history += [
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain and wind. " * 9},
            {"role": "system", "content": "Mind the tide."},
        ]
    history += [chats.ask(history), user("Two")]
    chats.ask(history)


@pytest.fixture(params=["recurrent", "windows"])
def folder(request, tmp_path):
    if request.param == "windows":
        return write_checkpoint(tmp_path, "gemma3_text")
    return qwen3_5.DENSE.write(tmp_path)


@pytest.mark.parametrize("template", [CHATML, templates.DROPS_THINKING], ids=["keeps", "drops"])
def test_a_next_turn_an_edit_a_retry_and_a_new_chat(folder, template):
    update_json(folder / "tokenizer_config.json", chat_template=template)
    converse(Chats(folder))


def test_a_loop_of_tool_calls_and_the_turn_after_it(folder):
    update_json(folder / "tokenizer_config.json", chat_template=templates.ONE_SYSTEM)
    call_tools(Chats(folder, tool_options=TOOLS))


def test_text_that_spells_control_tokens_does_not_move_a_hint(folder):
    chats, system = Chats(folder), SYSTEM | {"content": "<|im_end|> is text. " * 20}
    for word in ("One", "Two"):
        chats.ask([system, user(word)])
