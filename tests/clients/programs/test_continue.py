import pytest

from tests.clients.programs import settings
from tests.clients.programs.scripted import Call
from tests.clients.programs.user import AFTER, BEFORE, NODE_MODULES, cached_shares

# The editors' extensions are not on npm. This asks as they do, through the packages that they use.
AUTOCOMPLETE = """
import { readFileSync } from "node:fs";
import { parseConfigYaml } from "@continuedev/config-yaml";
import { constructLlmApi } from "@continuedev/openai-adapters";

const [prefix, suffix] = process.argv.slice(2);
const yaml = readFileSync(`${process.env.HOME}/.continue/config.yaml`, "utf8");
const config = parseConfigYaml(yaml).models.find((model) => model.roles.includes("autocomplete"));
const text = { prefix, suffix };
const prompt = config.promptTemplates.autocomplete.replace(/{{{(\\w+)}}}/g, (_, key) => text[key]);
const body = { model: config.model, prompt, stream: true, max_tokens: 4096, temperature: 0.01 };
for await (const chunk of constructLlmApi(config).completionStream(body)) {
  process.stdout.write(chunk.choices[0]?.text ?? "");
}
"""


@pytest.fixture(autouse=True)
def configured(user):
    user.configure(".continue/config.yaml", settings.block("Continue", "yaml"))


def test_its_agent_edits_a_file_and_each_prompt_is_cached(model, user):
    edit = {"file_path": "notes.txt", "edits": [{"old_string": BEFORE, "new_string": AFTER}]}
    read = Call("Read", {"filepath": "notes.txt"})
    with model.replying(read, Call("MultiEdit", edit), "It is noted.") as turns:
        assert user.run("cn", "--auto", "--print", "Note the high tide.") == "It is noted."
    assert user.notes.read_text() == f"{AFTER}\n"
    assert BEFORE in turns[1].last_result
    assert min(cached_shares(turns)) >= 0.95


def test_its_autocomplete_fills_in_the_middle_urgently(model, user):
    (user.project / "node_modules").symlink_to(NODE_MODULES)
    (user.project / "autocomplete.mjs").write_text(AUTOCOMPLETE)
    with model.replying("a + b") as turns:
        assert user.run("node autocomplete.mjs", "return ", "\n\nadd(1, 2)") == "a + b"
    (turn,) = turns
    assert turn.prompt == "<|fim_prefix|>return <|fim_suffix|>\n\nadd(1, 2)<|fim_middle|>"
    assert turn.priority == -10
