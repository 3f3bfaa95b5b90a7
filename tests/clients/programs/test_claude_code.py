import json

import pytest

from tests.clients.programs import settings
from tests.clients.programs.scripted import DENSE, HYBRID, THOUGHT, Call
from tests.clients.programs.user import AFTER, BEFORE, MCP_SERVER, cached_shares

CLAUDE = settings.block("Claude Code", "sh")
TIDE = "mcp__tides__high_tide"
SUMMARY = {"<summary> block": "<summary>The logs say that the tide is out.</summary>"}


def read(path):
    return Call("Read", {"file_path": path.name})


@pytest.mark.parametrize("family", [HYBRID, DENSE], ids=str)
def test_it_edits_a_file_and_each_prompt_is_cached(model, user):
    servers = json.dumps({"mcpServers": {"tides": MCP_SERVER}})
    flags = "--print", f"--allowed-tools=Edit,{TIDE}", f"--mcp-config={servers}"
    edit = {"file_path": user.notes.name, "old_string": BEFORE, "new_string": AFTER}
    with model.replying(
        read(user.notes),
        read(user.screenshot),
        Call("ToolSearch", {"query": f"select:{TIDE}", "max_results": 1}),
        Call(TIDE, {"port": "Leith"}),
        Call("Edit", edit),
        "It is noted.",
        "You are welcome.",
    ) as turns:
        assert user.run(CLAUDE, *flags, "Note Leith's high tide.") == "It is noted."
        assert user.run(CLAUDE, *flags, "--continue", "Thank you.") == "You are welcome."

    assert user.notes.read_text() == f"{AFTER}\n"
    assert BEFORE in turns[1].last_result
    assert "image" in turns[2].last_result
    assert "a port's next high tide" in turns[3].last_result
    assert "Leith has high tide at 06:42." in turns[4].last_result
    assert turns[5].prompt.count(THOUGHT) == 5
    assert min(cached_shares(turns)) >= 0.95


@pytest.mark.parametrize("alias", ["haiku", "sonnet", "opus"])
def test_a_subagent_gets_the_same_model(model, user, alias):
    task = {"description": "Tide", "prompt": "Is the tide in?", "model": alias}
    agent = Call("Agent", task | {"run_in_background": False})
    with model.replying(agent, "The tide is in.", "It is.") as turns:
        assert user.run(CLAUDE, "--print", "Ask an agent.") == "It is."
    assert "The tide is in." in turns[2].last_result


@pytest.mark.parametrize(
    ("is_told", "count"), [(True, 5), (False, 10)], ids=["in-time", "when-refused"]
)
def test_it_compacts_a_conversation_that_outgrows_the_context(model, user, is_told, count):
    lines = CLAUDE if is_told else CLAUDE.replace("CLAUDE_CODE_MAX_CONTEXT_TOKENS", "UNUSED")
    logs = [read(user.write_long_file(f"{index}.log", 6_000)) for index in range(count)]
    with model.replying(*logs, "It is out.", aside=SUMMARY, too_long=not is_told) as turns:
        assert user.run(lines, "--print", "Read the logs.") == "It is out."
    assert "the tide is out" in turns[-1].prompt
