import json

import pytest
import typer
from typer.testing import CliRunner

from headway.cli.bench import bench
from headway.exceptions import HeadwayError


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_chosen_workloads_are_repeated_shown_and_saved(fake_server, tmp_path):
    output = tmp_path / "results.json"
    result = run(
        *("--url", fake_server.url, "--repeats", 2, "--output", output),
        *("--workload", "prefill", "--workload", "urgent-beside-bulk"),
    )
    assert result.exit_code == 0
    for shown in ("first-model", "prompt tokens/s", "bulk kept"):
        assert shown in result.stdout

    saved = json.loads(output.read_text())
    assert list(saved["throughput"]) == ["prefill"]
    assert len(saved["throughput"]["prefill"]["runs"]) == 2
    runs = saved["urgent_beside_bulk"]["runs"]
    assert len(runs) == 2
    kept = sum(len(each["idle"]) + len(each["beside_job"]) for each in runs)
    assert kept == sum(body["max_tokens"] == 32 for body in fake_server.bodies)

    prompts = [tuple(body["prompt"]) for body in fake_server.bodies]
    assert len(set(prompts)) == len(prompts)


def test_an_output_that_cannot_be_written_is_refused_before_any_work(fake_server, tmp_path):
    with pytest.raises(HeadwayError, match="there is no folder"):
        run("--url", fake_server.url, "--output", tmp_path / "missing" / "results.json")
    assert fake_server.paths == []


@pytest.mark.parametrize("option", [("--workload", "nonsense"), ("--repeats", 0)])
def test_a_bad_option_is_a_usage_error(fake_server, option):
    assert run("--url", fake_server.url, *option).exit_code == 2
    assert fake_server.paths == []
