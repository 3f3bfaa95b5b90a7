"""A model that says what a test tells it to, behind a real server.

The template, tokenizer, grammar, parser, forward pass and prefix cache are all the product's.
"""

import json
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import manual, tiny
from tests.published import qwen3_5
from tests.server.process import Server, serving_all

VOCABULARY = 8192
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
MARKERS += ["<tool_response>", "</tool_response>"]
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
SIZES = {"vocab_size": VOCABULARY, "max_position_embeddings": 262144}
THOUGHT = "One step at a time."

# Like Qwen3.5's: tools come first, only the first message may be the system's, and the prompt
# opens the thinking. Each family fills in CALL and SHOWS_THINKING.
_TEMPLATE = """\
{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}\
{% for m in messages %}\
{% if m.role == 'developer' or m.role == 'system' and not loop.first %}\
{{ raise_exception('a system message must come first') }}\
{% elif m.role == 'tool' %}\
<|im_start|>user\n<tool_response>\n{{ m.content | trim }}\n</tool_response><|im_end|>\n\
{% else %}<|im_start|>{{ m.role }}\n\
{% if m.role == 'assistant' and SHOWS_THINKING %}\
<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}\
{{ m.content | trim }}\
{% for call in m.tool_calls %}<tool_call>\nCALL{{ '\\n' }}</tool_call>{% endfor %}<|im_end|>\n\
{% endif %}{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\
{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}"""
_UNTIL_THE_USER_SPEAKS = "'user' not in messages[loop.index:] | map(attribute='role')"
_JSON_CALL = "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
_XML_CALL = """\
<function={{ call.function.name }}>\n\
{% for key, value in call.function.arguments | items %}\
<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n\
{% endfor %}</function>"""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict

    def as_json(self):
        return json.dumps({"name": self.name, "arguments": self.arguments})

    def as_xml(self):
        parameters = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else json.dumps(value)}\n"
            "</parameter>\n"
            for key, value in self.arguments.items()
        )
        return f"<function={self.name}>\n{parameters}</function>"


@dataclass(frozen=True)
class Family:
    name: str
    write_weights: Callable[[Path], Path]
    call_template: str
    write_call: Callable[[Call], str]
    shows_thinking: str

    def __str__(self):
        return self.name

    def write(self, folder):
        self.write_weights(folder)
        (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
        template = _TEMPLATE.replace("CALL", self.call_template)
        template = template.replace("SHOWS_THINKING", self.shows_thinking)
        tiny.update_json(folder / "tokenizer_config.json", chat_template=template)


def _write_dense(folder):
    return tiny.write_checkpoint(folder, "qwen3", **SIZES, num_hidden_layers=1)


_HYBRID_WEIGHTS = qwen3_5.DENSE.changed("hybrid", **SIZES, **qwen3_5.SMALL)
HYBRID = Family("hybrid-xml", _HYBRID_WEIGHTS.write, _XML_CALL, Call.as_xml, _UNTIL_THE_USER_SPEAKS)
DENSE = Family("dense-json", _write_dense, _JSON_CALL, Call.as_json, "true")


@cache
def _tokenizer_json():
    """Trained on the manual, so that a prompt has about as many tokens as for a real model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(MARKERS),
        special_tokens=tiny.SPECIAL_TOKENS + FIM_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train(list(map(str, manual.PAGES)), trainer)
    tokenizer.add_tokens(MARKERS)
    return tokenizer.to_str()


@dataclass(frozen=True)
class Turn:
    """A request that reached the model."""

    prompt: str
    prompt_tokens: int
    cached_tokens: int
    priority: float

    @property
    def last_result(self):
        return self.prompt.rpartition("<tool_response>")[2].partition("</tool_response>")[0]


@dataclass
class ScriptedModel:
    family: Family
    folder: Path
    server: Server

    @contextmanager
    def replying(self, *replies, aside=None, too_long=False):
        """Answers each request in order with a text or a `Call`, and yields a list of `Turn`s.

        `aside` answers the requests whose timing is the client's choice, such as one for a summary.
        Each key is a phrase in the last message of such a request.

        The list fills as the block ends. By then every reply must have been given, and no request
        may have failed. With `too_long`, some must have got a 400.
        """
        script = {"replies": list(map(self._text, replies)), "aside": aside or {}}
        tiny.write_json(self.folder / "script.json", script)
        faults, record = self.folder / "faults.txt", self.folder / "turns.jsonl"
        for file in (faults, record):
            file.write_text("")
        earlier, turns = len(self._statuses()), []
        try:
            yield turns
        finally:
            assert not faults.read_text(), faults.read_text()
        turns += [Turn(**json.loads(line)) for line in record.read_text().splitlines()]
        statuses = {200, 400} if too_long else {200}
        assert set(self._statuses()[earlier:]) == statuses, self.server.log()
        unused = json.loads((self.folder / "script.json").read_text())["replies"]
        assert not unused, unused

    def _text(self, reply):
        if isinstance(reply, Call):
            return f"<tool_call>\n{self.family.write_call(reply)}\n</tool_call>"
        return reply

    def _statuses(self):
        events = map(json.loads, self.server.log().splitlines())
        return [each["status"] for each in events if each["message"].startswith("POST")]


@contextmanager
def serving_scripted(family, folder, name, max_model_len):
    """On the manual's port."""
    family.write(folder / "checkpoint")
    settings = {"folder": str(folder), "served_model_name": name, "max_model_len": max_model_len}
    flags = "--port=8000", f"--data-dir={folder}/data", "--log-level=debug", "--log-format=json"
    prefix = "env", f"SCRIPTED_MODEL={json.dumps(settings)}"
    app = "tests.clients.programs.scripted_app:app"
    with serving_all(app, *flags, prefix=prefix, cwd=manual.ROOT) as server:
        yield ScriptedModel(family, folder, server)
