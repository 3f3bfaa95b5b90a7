"""The app that serves a `ScriptedModel`: a built-in model in all but its choice of tokens.

Each step's mask is narrowed to the script's next token. A token that the grammar forbids fails the
request, since a real model could not have written it.
"""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from headway import serve
from headway.engine import core
from headway.engine.messages import Delta
from headway.engine.request_state import RequestState
from headway.exceptions import EngineError
from headway.hosting.model import Model
from tests.clients.programs.scripted import THOUGHT
from tests.tiny import END_OF_TURN

SETTINGS = json.loads(os.environ["SCRIPTED_MODEL"])
FOLDER = Path(SETTINGS.pop("folder"))


def _take_reply(prompt):
    file = FOLDER / "script.json"
    script, last_message = json.loads(file.read_text()), prompt.rpartition("<|im_start|>user")[2]
    for phrase, reply in script["aside"].items():
        if phrase in last_message:
            return reply
    reply, *later = script["replies"] or [None]
    file.write_text(json.dumps(script | {"replies": later}))
    return reply


class ScriptedRequest(RequestState):
    """Writes a reply from script.json, and adds a line to turns.jsonl at its first token."""

    def __init__(self, request, tokenizer):
        super().__init__(request, tokenizer)
        self._tokenizer = tokenizer
        self._prompt = tokenizer.decode(request.prompt)
        reply = _take_reply(self._prompt)
        if reply and self._prompt.endswith("<think>\n"):
            reply = f"{THOUGHT}\n</think>\n\n{reply}"
        self._script = reply and [*tokenizer.encode(reply, add_special_tokens=False), END_OF_TURN]
        self._fault = None if reply else "the script has no reply left"

    def samples(self, chunk):
        samples = super().samples(chunk)
        if self._fault or not samples:
            return samples
        size, written = self._tokenizer.num_tokens // 8 + 1, len(self.output)
        for index, token in enumerate(self._script[written : written + len(samples)]):
            sample, only = samples[index], 1 << token
            if sample.allowed and not only & int.from_bytes(sample.allowed, "little"):
                text = self._tokenizer.decode(self._script[: written + index + 1])
                self._fault = f"the grammar forbids the last token of {text!r}"
            samples[index] = replace(sample, allowed=only.to_bytes(size, "little"))
            if chunk.drafts[index : index + 1] != (token,):
                break  # the later rows follow a wrong draft
        return samples

    def apply_output(self, chunk, output):
        if chunk.ends_sequence and not self.output:
            self._record()
        if chunk.ends_sequence and self._fault:
            with (FOLDER / "faults.txt").open("a") as faults:
                print(self._fault, file=faults)
            return [Delta(self.request.id, error=EngineError(self._fault))]
        return super().apply_output(chunk, output)

    def _record(self):
        turn = {
            "prompt": self._prompt,
            "prompt_tokens": len(self.request.prompt),
            "cached_tokens": self.sequence.cached_tokens,
            "priority": self.request.urgency.priority,
        }
        with (FOLDER / "turns.jsonl").open("a") as turns:
            print(json.dumps(turn), file=turns)


class ScriptedReplica(Model):
    async def __init__(self, *arguments):
        core.RequestState = ScriptedRequest
        await super().__init__(*arguments)


with patch("headway.hosting.model.Model", ScriptedReplica):
    app = serve.model(FOLDER / "checkpoint", device="cpu", **SETTINGS)
