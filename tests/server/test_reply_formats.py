"""Models that think and call in formats of their own, on every chat route and in a job."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from tokenizers import Tokenizer

from headway.checkpoints import ModelMetadata
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.input_processor import InputProcessor
from tests.engine.chat.test_formats import read
from tests.engine.templates import write_with_template
from tests.jobs import batches
from tests.server.process import serving_all


def template(call, *, thought="", prompt="", instructions=""):
    """`call` shows `f`, a call's function. `thought` shows `t`."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}" + instructions + "<|im_end|>\n"
        "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}{% set t = m.reasoning_content %}" + thought + "{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


def pairs(pair, separator=""):
    between = "{{ '" + separator + "' if not loop.last }}"
    return "{% for k, v in f.arguments.items() %}" + pair + between + "{% endfor %}"


def thinking(opener, closer):
    """The prompt opens the thought, since a random model would not."""
    return {"thought": opener + "{{ t }}" + closer, "prompt": opener}


JSON = "{{ f.arguments | tojson }}"
THINK = thinking("<think>", "</think>")
MODELS = {
    "qwen-xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        **THINK,
    ),
    "gemma4": template(
        "<|tool_call>call:{{ f.name }}{{ '{' }}"
        + pairs("""{{ k }}:{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}""", ",")
        + "}<tool_call|>",
        **thinking("<|channel>thought", "<channel|>"),
    ),
    "harmony": template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON,
        **thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ),
    "glm": template(
        "<tool_call>{{ f.name }}"
        + pairs("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
        + "</tool_call>",
        **THINK,
    ),
    "lfm2": template(
        "<|tool_call_start|>[{{ f.name }}("
        + pairs("{{ k }}={{ v | tojson }}", ", ")
        + ")]<|tool_call_end|>",
        **THINK,
    ),
    "mistral": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON,
        **thinking("[THINK]", "[/THINK]"),
    ),
    "mistral-nemo": template("[TOOL_CALLS][{{ f | tojson }}]"),
    "granite": template("", instructions="Reply with <|tool_call|> and a list."),
    "hermes": template("", instructions="Write each call in <tool_call> tags."),
    "prompted": template("<tool_call>{{ f.name }} {{ f.arguments }}</tool_call>"),
}
SPECIAL = {
    "qwen-xml": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    "gemma4": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    "harmony": ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"],
}


def write(folder, template, special=()):
    write_with_template(folder, template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def format_name(folder):
    input_processor = InputProcessor(ModelMetadata.open(folder), 256)
    return input_processor.chat_prompt([{"role": "user", "content": "Hi"}]).format.name


@pytest.mark.parametrize("name", MODELS)
def test_the_template_decides_the_format(tmp_path, name):
    assert format_name(write(tmp_path, MODELS[name])) == name


def test_the_vocabulary_decides_if_the_template_does_not_say(tmp_path):
    assert format_name(write(tmp_path, template(""), ["<|tool_call_start|>"])) == "lfm2"


def test_a_marker_stays_hidden_in_a_model_that_lacks_its_format(tmp_path):
    tokenizer = ModelMetadata.open(write(tmp_path, template(""), ["<|end|>"])).tokenizer
    assert tokenizer.token_id("<|end|>") in tokenizer.special_tokens


def test_a_call_ends_a_thought_only_if_there_are_tools(tmp_path):
    inputs = InputProcessor(ModelMetadata.open(write(tmp_path, MODELS["qwen-xml"])), 256)
    tools = [Tool("find", None, None, strict=False)]
    prompt = inputs.chat_prompt(HELLO, tool_options=ToolOptions(tools, tools, False, True))
    reply = "Hm\n" + prompt.format.write([("find", "{}")])
    assert read(prompt, [reply]) == ("Hm", "", [("find", {})])
    assert read(inputs.chat_prompt(HELLO), [reply]) == (reply, "", [])


class Agent(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)
    id: Literal["007"]
    rank: Literal[7]


SCHEMA, EXPECTED = Agent.model_json_schema(), {"id": "007", "rank": 7}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    return {name: str(write(root / name, MODELS[name], SPECIAL[name])) for name in SPECIAL}


@pytest.fixture(scope="module")
def server(folders):
    with serving_all(*folders.values()) as server:
        yield server


def chat_request(model):
    return {
        "model": model,
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "seed": 0,
    }


@pytest.mark.parametrize("name", SPECIAL)
def test_a_thought_and_a_call_come_apart_on_chat_and_in_a_job(server, folders, name):
    ask, budget = chat_request(folders[name]), {"thinking_token_budget": 6}
    whole = server.openai.chat.completions.create(**ask, extra_body=budget)
    with server.openai.chat.completions.stream(**ask, extra_body=budget) as stream:
        streamed = stream.get_final_completion()
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": ask | budget}
    _, (result,), _ = batches.outcome(server, batches.submit(server, [line], line["url"]))

    replies = whole.to_dict(), streamed.to_dict(), result["response"]["body"]
    for (choice,) in (reply["choices"] for reply in replies):
        message = choice["message"]
        (call,) = message["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == EXPECTED
        assert (choice["finish_reason"], message["content"] or None) == ("tool_calls", None)
        assert message["reasoning_content"] == whole.choices[0].message.reasoning_content


@pytest.mark.parametrize("name", SPECIAL)
def test_they_come_apart_on_messages(server, folders, name):
    ask = {
        "model": folders[name],
        "max_tokens": 200,
        "messages": HELLO,
        "tools": [{"name": "find", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "find"},
        "thinking": {"type": "enabled", "budget_tokens": 6},
        "extra_body": {"seed": 0},
    }
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        with client.messages.stream(**ask) as stream:
            streamed = stream.get_final_message()
        for message in (client.messages.create(**ask), streamed):
            thought, call = message.content
            assert (thought.thinking, call.input) == (streamed.content[0].thinking, EXPECTED)


@pytest.mark.parametrize("name", SPECIAL)
def test_they_come_apart_on_responses(server, folders, name):
    ask = {
        "model": folders[name],
        "input": "Hello",
        "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "find"},
        "extra_body": {"seed": 0, "thinking_token_budget": 6},
    }
    with server.openai.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    for response in (server.openai.responses.create(**ask), streamed):
        thought, call = response.output
        assert thought.content == streamed.output[0].content
        assert json.loads(call.arguments) == EXPECTED
