import json

import pytest

from tests.server.process import run_headway

APPS = """
import headway
from headway import serve

@serve.deployment
class Journal:
    def __call__(self, value):
        return 1 / value

    def note(self, value):
        with open("calls", "a") as calls:
            print(value, headway.current_urgency().priority, file=calls)

app = Journal.bind()
with serve.InputNode() as x:
    graph = Journal.bind().note.bind(x)
"""


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "main.py").write_text(APPS)
    return lambda *arguments: run_headway("bench", *arguments, cwd=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        (["main:app", "--method=note", '--input={"a": 1}', "--priority=bulk"], "{'a': 1} 10.0"),
        (["main:graph", "--priority=-2.5"], "0 -2.5"),
    ],
)
def test_an_app_is_called_as_asked_and_its_figures_are_saved(bench, tmp_path, arguments, call):
    result = bench(*arguments, "--clients=4", "--requests=20", "--output=out.json")
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "calls").read_text().splitlines() == [call] * (4 + 20)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["clients"], saved["requests"]) == (4, 20)
    assert f"{saved['requests_per_second']:,.1f}" in result.stdout
    assert f"{saved['latency_ms']['p99']:,.3f} ms" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["main:app", "--clients=4"], "ZeroDivisionError"),
        (["main:app", "--method=missing"], "missing"),
        (["main:graph", "--method=note"], "leave out --method"),
        (["main:app", "--input=tides"], "--input must be JSON"),
        (["main:app", "--priority=nan"], "--priority must be"),
        (["main:app", "--repeats=3"], "--repeats goes only with --url"),
        ([], "exactly one of"),
    ],
)
def test_a_failure_names_its_cause_and_gives_no_figures(bench, tmp_path, arguments, message):
    result = bench(*arguments, "--output=out.json")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [("main:app", "exactly one of"), ("--clients=2", "--clients goes only with MODULE:APP")],
)
def test_a_url_is_not_mixed_with_an_app(bench, fake_server, argument, message):
    assert message in bench("--url", fake_server.url, argument).stderr
    assert fake_server.paths == []
