"""The chat that a Responses request stands for."""

import json
import re

import pytest

from headway.protocols.openai.responses.body import ResponsesBody
from headway.protocols.parsing import parse_body

HELLO = {"role": "user", "content": "Hello"}


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def chat(**fields):
    return parse_body(ResponsesBody, {"input": [HELLO], **fields}).translate().chat


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def test_every_function_has_a_name_of_its_own_that_any_upstream_takes():
    spaces = [("a", "b__c"), ("a__b", "c"), ("a__", "b__c"), ("n" * 99, "f"), ("n" * 98, "f")]
    tools = [*(namespace(space, function(name)) for space, name in spaces), function("a__b__c")]
    calls = [
        {"type": "function_call", "call_id": "1", "namespace": space, "name": name, "arguments": ""}
        for space, name in [*spaces, (None, "a__b__c")]
    ]
    translated = chat(tools=tools, input=[HELLO, *calls])
    offered = names(translated["tools"])
    assert offered == names(translated["messages"][1]["tool_calls"])
    assert (len(set(offered)), offered[-1]) == (6, "a__b__c")
    assert all(re.fullmatch(r"\w{1,64}", name) for name in offered)


def test_an_upstream_gets_plain_functions_and_none_is_out_of_reach():
    format = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
    tools = [
        namespace("n", function("late", defer_loading=True)) | {"description": "Notes"},
        {"type": "custom", "name": "count", "format": format},
        {"type": "tool_search", "execution": "client"},
        {"type": "web_search"},
    ]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [function("extra")]},
        HELLO,
        {"type": "tool_search_output", "call_id": "1", "tools": [function("found")]},
    ]
    translated = chat(tools=tools, input=items)
    assert names(translated["tools"]) == ["n__late", "count", "tool_search", "extra", "found"]
    late, count = (tool["function"] for tool in translated["tools"][:2])
    assert late == {"name": "n__late", "description": "About all n tools: Notes"}
    assert count["description"].endswith("[0-9]+")
    assert count["parameters"]["properties"] == {"input": {"type": "string"}}
    assert translated["messages"][-1]["content"].endswith('[{"name": "found"}]')


@pytest.mark.parametrize(
    ("chosen", "allowed"),
    [
        ([function("f")], ["f"]),
        ([function("f", namespace="n")], ["n__f"]),
        ([function("n.f"), {"type": "web_search"}], ["n__f"]),
        ([{"type": "custom", "name": "g"}], ["n__g"]),
        ([{"type": "namespace", "name": "n"}], ["n__f", "n__g"]),
        ([{"type": "web_search"}], None),
    ],
)
def test_a_choice_finds_its_tools(chosen, allowed):
    tools = [function("f"), namespace("n", function("f"), {"type": "custom", "name": "g"})]
    translated = chat(tools=tools, tool_choice={"type": "allowed_tools", "tools": chosen})
    choice = translated["tool_choice"]
    assert names(choice["allowed_tools"]["tools"]) == allowed if allowed else choice == "none"


def test_an_agents_history_keeps_all_that_a_model_can_read():
    image = {"type": "input_image", "image_url": "data:,", "detail": "original"}
    thought = [{"type": "reasoning_text", "text": "Hm"}]
    items = [
        {"type": "compaction", "encrypted_content": "x"},
        HELLO,
        {"type": "web_search_call", "id": "ws", "status": "completed"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"type": "reasoning", "summary": [], "content": thought},
        {"role": "assistant", "phase": "commentary", "content": "Wait"},
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": 'é"\n'},
        {"type": "local_shell_call", "call_id": "2", "action": {"command": ["ls"]}},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [image]},
        {"type": "local_shell_call_output", "id": "2", "output": "a.txt"},
        {"role": "developer", "content": "Be brief"},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Done"}]},
    ]
    translated = chat(input=items, reasoning={"effort": "high", "summary": "auto"})
    user, assistant, *rest = translated["messages"]
    assert re.fullmatch(r"\[.* left out .*\]\nHello", user["content"])
    assert (assistant["reasoning_content"], assistant["content"]) == ("Hm", "Wait")
    calls = [call["function"] for call in assistant["tool_calls"]]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
        ("patch", {"input": 'é"\n'}),
        ("local_shell", {"command": ["ls"]}),
    ]
    shown = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert rest == [
        {"role": "tool", "tool_call_id": "1", "content": [shown]},
        {"role": "tool", "tool_call_id": "2", "content": "a.txt"},
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Done"},
    ]
    assert translated["reasoning_effort"] == "low"
