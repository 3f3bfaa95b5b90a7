"""A reply as a published template writes it is allowed by the grammar, and read back whole.

It needs the llama.cpp that the benchmarks install, so it runs only when named.
"""

import json
from os.path import commonprefix

import pytest

from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.grammars.messages import definition_of, source_of
from headway.engine.grammars.worker import GrammarCompiler
from tests.engine.chat.agent_chats import say
from tests.engine.chat.published_prompts import (  # noqa: F401 - fixtures and the skip
    THINKING,
    folder,
    inputs,
    name,
    pytestmark,
)
from tests.engine.chat.test_formats import EDIT, read
from tests.tiny import END_OF_TURN

ARGUMENTS = {"force": True, "id": "007", "line": 7, "note": 'Say "<b>"\n', "tags": ["a", "7"]}


@pytest.mark.parametrize("strict", [False, True])
def test_a_thought_and_a_call_are_read_back(name, inputs, strict):  # noqa: F811
    tool = Tool(
        "edit",
        "Edits",
        EDIT | {"properties": {x: EDIT["properties"][x] for x in ARGUMENTS}},
        strict,
    )
    options = {
        "tool_options": ToolOptions([tool], [tool], is_required=False, is_parallel=True),
        "template_kwargs": {"enable_thinking": True},
    }
    call = {"id": "1", "function": {"name": "edit", "arguments": json.dumps(ARGUMENTS)}}
    thought = "Hm" if name in THINKING else ""
    turn = {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    prompt = inputs.chat_prompt([say("user", "?")], **options)
    later = inputs.chat_prompt([say("user", "?"), turn, result], **options)
    before, after = (inputs.detokenize(each.tokens) for each in (prompt, later))
    rest = inputs.tokenize(after[len(commonprefix([before, after])) :], add_special_tokens=False)  # noqa: RUF071

    compiler = GrammarCompiler(inputs.tokenizer, [END_OF_TURN])
    matcher = compiler.compile(definition_of(source_of(prompt, None), compiler.find_error))
    pieces = []
    for token in rest:
        matcher.consume_token(token)
        assert not matcher.is_error(), "".join(pieces) + inputs.detokenize([token])
        pieces.append(inputs.detokenize([token]))
        if "007" in "".join(pieces) and matcher.is_accepting():
            break
    assert read(prompt, pieces) == (thought, "", [("edit", ARGUMENTS)])
