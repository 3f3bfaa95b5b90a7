import json
from subprocess import PIPE

import pytest

from tests.clients.programs import settings
from tests.clients.programs.scripted import DENSE, HYBRID, THOUGHT, Call
from tests.clients.programs.user import AFTER, BEFORE, MCP_SERVER, cached_shares, stop

CODEX = settings.quoted("Codex", "HEADWAY_API_KEY")
EXEC = f"{CODEX} exec --skip-git-repo-check"
CONFIG = settings.block("Codex", "toml")
TIDES = f"""
[mcp_servers.tides]
command = {json.dumps(MCP_SERVER["command"])}
args = {json.dumps(MCP_SERVER["args"])}
required = true
"""
PATCH = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
PATCH_TOOL = Call("apply_patch", {"input": PATCH})
SUMMARY = {"COMPACTION": "The log says that the tide is out."}


def shell(command):
    return Call("exec_command", {"cmd": command})


def configure(user, *, catalog=None, config=CONFIG):
    """`catalog` has any fields to add to the manual's entry. None goes without a catalog."""
    top = ['sandbox_mode = "workspace-write"', 'approval_policy = "never"']
    if catalog is not None:
        (entry,) = json.loads(settings.block("Codex", "json"))["models"]
        user.configure(".codex/models.json", json.dumps({"models": [entry | catalog]}))
        top.append(settings.quoted("Codex", "model_catalog_json"))
    user.configure(".codex/config.toml", "\n".join([*top, config, TIDES]))


def edit_and_resume(model, user, edit):
    with model.replying(
        shell("cat notes.txt"),
        Call("view_image", {"path": "screenshot.png"}),
        Call("mcp__tides__high_tide", {"port": "Leith"}),
        edit,
        "It is noted.",
        "You are welcome.",
    ) as turns:
        assert user.run(EXEC, "Note Leith's high tide.") == "It is noted."
        assert user.run(EXEC, "resume", "--last", "Thank you.") == "You are welcome."

    assert user.notes.read_text() == f"{AFTER}\n"
    assert BEFORE in turns[1].last_result
    assert "image" in turns[2].last_result
    assert "Leith has high tide at 06:42." in turns[3].last_result
    assert turns[4].prompt.count(THOUGHT) == 4
    return turns


@pytest.mark.parametrize("family", [HYBRID, DENSE], ids=str)
def test_it_edits_through_its_shell_and_each_prompt_is_cached(model, user):
    configure(user)
    turns = edit_and_resume(model, user, shell(f"apply_patch <<'END'\n{PATCH}\nEND"))
    assert min(cached_shares(turns)) >= 0.95


@pytest.mark.parametrize("family", [DENSE], ids=str)
def test_it_edits_with_a_custom_tool_and_each_prompt_is_cached(model, user):
    configure(user, catalog={})
    assert min(cached_shares(edit_and_resume(model, user, PATCH_TOOL))) >= 0.95


def test_where_a_template_drops_old_thinking_the_cache_has_all_before_it(model, user):
    """The catalog's instructions are so short that the rewritten turns are over 5% of a prompt."""
    configure(user, catalog={})
    turns = edit_and_resume(model, user, PATCH_TOOL)
    assert min(cached_shares(turns)[:-1]) >= 0.95
    assert THOUGHT not in turns[-1].prompt
    assert turns[-1].cached_tokens >= 0.99 * turns[0].prompt_tokens


def test_the_model_is_told_of_an_image_that_the_user_attaches(model, user):
    configure(user)
    with model.replying("I cannot see it.") as turns:
        assert user.run(EXEC, "What is this?", "--image", user.screenshot) == "I cannot see it."
    assert "An image was left out" in turns[0].prompt


def test_a_patch_is_held_to_its_grammar(model, user):
    configure(user, catalog={}, config=CONFIG + "stream_max_retries = 0\nrequest_max_retries = 0\n")
    patch = Call("apply_patch", {"input": PATCH.replace("Update", "Rewrite")})
    forbidden = pytest.raises(AssertionError, match=r"the grammar forbids .*\*\*\* R")
    with forbidden, model.replying(patch):
        user.run(EXEC, "Note Leith's high tide.")


def test_a_tool_that_it_searches_for_can_be_called_and_keeps_the_cache(model, user):
    configure(user, catalog={"supports_search_tool": True})
    search = Call("tool_search", {"query": "high tide"})
    with model.replying(search, Call("mcp__tides__high_tide", {"port": "Oslo"}), "Early.") as turns:
        assert user.run(EXEC, "When is Oslo's high tide?") == "Early."
    assert "a port's next high tide" not in turns[0].prompt
    assert "a port's next high tide" in turns[1].last_result
    assert "Oslo has high tide at 06:42." in turns[2].last_result
    assert min(cached_shares(turns)) >= 0.95


def test_it_compacts_before_the_context_is_full(model, user):
    configure(user)
    logs = 7 * [shell(f"cat {user.write_long_file('tide.log', 9_000).name}")]
    with model.replying(*logs, "It is out.", aside=SUMMARY) as turns:
        assert user.run(EXEC, "Read the log.") == "It is out."
    assert "the tide is out" in turns[-1].prompt


def compact(user, thread):
    """Does what `/compact` does, by the protocol that Codex's terminal speaks."""
    process = user.start(CODEX, "app-server", stdin=PIPE, stdout=PIPE)
    events = map(json.loads, process.stdout)
    calls = {
        "initialize": {"clientInfo": {"name": "test", "version": "1"}},
        "thread/resume": {"threadId": thread},
        "thread/compact/start": {"threadId": thread},
    }
    try:
        for method, params in calls.items():
            call = {"id": method, "method": method, "params": params}
            print(json.dumps(call), file=process.stdin, flush=True)
            assert "result" in next(each for each in events if each.get("id") == method)
        next(each for each in events if each.get("method") == "turn/completed")
    finally:
        stop(process)


@pytest.mark.parametrize("context", [32768])
def test_it_knows_a_prompt_that_is_too_long_and_compacts_when_asked(model, user):
    configure(user)
    logs = 3 * [shell(f"cat {user.write_long_file('tide.log', 9_000).name}")]
    with model.replying(*logs, "It is out.", aside=SUMMARY) as turns:
        first, *_, last = map(json.loads, user.run(EXEC, "--json", "Read the log.").splitlines())
        assert "ran out of room" in last["error"]["message"]
        compact(user, first["thread_id"])
        assert user.run(EXEC, "resume", "--last", "Go on.") == "It is out."
    assert "the tide is out" in turns[-1].prompt


def test_it_shows_the_models_thinking(model, user):
    configure(user)
    with model.replying("It is out."):
        events = map(json.loads, user.run(EXEC, "--json", "How is the tide?").splitlines())
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert [item["text"].strip() for item in items if item["type"] == "reasoning"] == [THOUGHT]
