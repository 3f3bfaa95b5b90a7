"""The manual's examples that call a server. tests/clients has those that need other projects."""

import json
import re

import pytest

from tests.engine import templates
from tests.manual import CHAT, URL, examples
from tests.runtime.conftest import eventually
from tests.server.process import serving


def run(page, server, section=None):
    exec(examples(page, {URL: server.url, CHAT: "model"}, section), made := {})
    made["client"].close()
    return made


@pytest.fixture(scope="module")
def brief_server(tmp_path_factory):
    """The examples set no limit, and a random model seldom stops by itself."""
    model = templates.write_with_template(tmp_path_factory.mktemp("manual"), templates.HERMES)
    with serving(model, "--max-model-len=512") as server:
        yield server


@pytest.mark.parametrize(
    ("page", "section"),
    [
        ("README.md", None),
        ("docs/guide/getting-started.md", None),
        ("docs/reference/http.md", "The Messages API"),
        ("docs/reference/http.md", "The Responses API"),
        ("docs/reference/http.md", "Stored responses"),
    ],
)
def test_a_question_is_answered(brief_server, capsys, page, section):
    run(page, brief_server, section)
    assert capsys.readouterr().out.strip()


def test_the_examples_of_schemas_and_tools_run(brief_server, capsys):
    run("docs/guide/tools.md", brief_server)
    shaped, call, alarm = capsys.readouterr().out.splitlines()
    assert shaped.startswith("is_high=")
    assert "name='tide_table'" in call
    assert re.fullmatch("[01][0-9]:[0-5][0-9]", alarm)


def test_the_batch_example_runs(brief_server, capsys, tmp_path, monkeypatch):
    body = {"model": "model", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    line = {"custom_id": "first", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "requests.jsonl").write_text(json.dumps(line))
    monkeypatch.chdir(tmp_path)
    evening, morning = examples("docs/guide/batch-jobs.md", {URL: brief_server.url}).split(
        "# In the morning:"
    )
    exec(evening, made := {})
    with made["client"] as client:
        eventually(lambda: client.batches.retrieve(made["batch"].id).status == "completed")
        exec(morning, made)
    printed = capsys.readouterr().out
    assert printed.startswith("completed")
    assert '"first"' in printed
