"""What a Messages request becomes as a chat, with the blocks and tools that agents send."""

import json

import pytest

from headway.hosting.handle import prompt_parts
from headway.protocols.anthropic.body import MessagesBody
from headway.protocols.billing_header import without_billing_header
from headway.protocols.parsing import parse_body

HELLO = {"role": "user", "content": "Hello"}
HEADER = "x-anthropic-billing-header: cc_version=2.1.9.e51; cc_entrypoint=cli; cch=a5145;"
PNG = {"type": "base64", "media_type": "image/png", "data": "AAAA"}


def translated(*messages, **fields):
    body = {"messages": list(messages), "max_tokens": 9, **fields}
    return parse_body(MessagesBody, body).translate()


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def result(*blocks):
    return turn("user", {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)})


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


@pytest.mark.parametrize(
    ("system", "rest"),
    [
        ([text(HEADER), text("Be brief")], [text("Be brief")]),
        ([text(f"{HEADER}\nBe brief")], [text("Be brief")]),
        (f"{HEADER}Be brief; a=b;", "Be brief; a=b;"),
        (f"{HEADER[:-1]}\n\na=b; is code", "a=b; is code"),
        ("x-anthropic-billing-header: 8 f3\r\nBe brief", "Be brief"),
        (f"Never send {HEADER}", f"Never send {HEADER}"),
        (HEADER, None),
    ],
)
def test_the_billing_header_is_dropped_and_no_instruction_with_it(system, rest):
    def bodies(content):
        turns = [{"role": "system", "content": content}, HELLO] if content else [HELLO]
        own = [{name: content} if content else {} for name in ("system", "instructions")]
        return [*own, {"messages": turns}, {"input": turns}]

    for sent, expected in zip(bodies(system), bodies(rest), strict=True):
        assert without_billing_header(sent) == expected
        assert list(prompt_parts(sent)) == list(prompt_parts(expected))


def test_the_chat_has_only_what_the_client_asked_for():
    assert translated(HELLO).chat == {"messages": [HELLO], "max_tokens": 9}
    ignored = {"context_management": {"edits": []}, "metadata": {"user_id": "a"}}
    ignored["thread"] = {"type": "create"}
    hosted = {"tools": [{"type": "web_search_20250305"}], "tool_choice": {"type": "auto"}}
    assert translated(HELLO, **ignored, **hosted).chat == translated(HELLO).chat


DOCUMENT = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "Twice"}}


@pytest.mark.parametrize(
    ("block", "content"),
    [
        (
            {"type": "image", "source": PNG},
            [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}],
        ),
        (
            {"type": "document", "source": {"type": "file", "file_id": "f"}},
            [{"type": "file", "file": {"file_id": "f"}}],
        ),
        (DOCUMENT, "Tides\nTwice"),
        ({"type": "document", "source": {"type": "content", "content": [text("Twice")]}}, "Twice"),
        (
            {"type": "search_result", "title": "Tides", "source": "wiki", "content": [text("Two")]},
            "Tides\nwiki\nTwo",
        ),
    ],
)
def test_a_block_reads_the_same_in_a_turn_and_in_a_result(block, content):
    for message in (turn("user", block), result(block)):
        assert translated(message).chat["messages"][0]["content"] == content


def test_a_server_tools_call_and_result_stay_in_the_history():
    def exchange(name, content):
        use = {"type": "server_tool_use", "id": name, "name": name, "input": {}}
        return use, {"type": f"{name}_tool_result", "tool_use_id": name, "content": content}

    search = exchange("web_search", [{"title": "Tides", "encrypted_content": "secret"}])
    fetch = exchange("web_fetch", {"type": "web_fetch_result", "content": DOCUMENT})
    chat = translated(HELLO, turn("assistant", *search, *fetch)).chat
    assert [(each["role"], each["content"]) for each in chat["messages"][1:]] == [
        ("assistant", ""),
        ("tool", '{"title": "Tides"}'),
        ("assistant", ""),
        ("tool", "Tides\nTwice"),
    ]
    assert "continue_final_message" not in chat


def test_system_messages_keep_their_place_until_they_are_cleared():
    def system(words, **fields):
        return {"role": "system", "content": words, **fields}

    brief = {"clear_at": "next_user_message"}
    turns = HELLO, system("a", **brief), system([text("b")]), result(), system("c", **brief)
    messages = translated(*turns, system(None, output_config={})).chat["messages"]
    assert [each["role"] for each in messages] == ["user", "system", "tool", "system"]
    assert [each["content"] for each in messages] == ["Hello", "b", "", "c"]


def offered(*messages, tools):
    """Whether each tool that the model may call is left out of the list in its prompt."""
    translation = translated(*messages, tools=tools)
    plain = [each["function"] for each in translation.chat["tools"]]
    deferred = {each.function.name: each.is_deferred for each in translation.chat_body().tools}
    assert plain == [{"name": name, "parameters": {"type": "object"}} for name in deferred]
    return deferred


def test_a_deferred_tool_is_defined_where_it_is_loaded():
    def change(kind, **named):
        return turn("system", {"type": f"tool_{kind}", "tool": named})

    tools = [tool("search"), tool("tide", defer_loading=True)]
    found = result({"type": "tool_reference", "tool_name": "tide"})
    assert offered(HELLO, tools=tools) == {"search": False}
    assert offered(HELLO, tools=tools[1:]) == {"tide": False}
    assert offered(found, tools=tools) == {"search": False, "tide": True}
    definition = json.dumps({"name": "tide", "parameters": {"type": "object"}})
    assert definition in translated(found, tools=tools).chat["messages"][0]["content"]
    assert "tide is not available" in translated(found).chat["messages"][0]["content"]

    added = change("addition", type="tool_definition", definition=tool("moon"))
    removed = change("removal", type="tool_reference", name="tide")
    assert offered(found, added, removed, tools=tools) == {"search": False, "moon": True}

    hosted = {"type": "tool_search_tool_regex_20251119", "name": "find"}
    assert offered(HELLO, tools=[hosted, *tools]) == {"search": False, "tide": False}
