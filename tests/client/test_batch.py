import json
import re
import signal
import subprocess

import pytest

from headway.client.batch.run import OutputFile
from headway.client.batch.sources import PromptOptions, RecordFile, fingerprint
from headway.exceptions import InvalidRequest
from tests.jobs.batches import as_file, ids, request, submit, text
from tests.server.process import HEADWAY, run_headway


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def interrupt_midway(*arguments, cwd):
    command = [*HEADWAY, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=cwd) as process:
        for line in process.stderr:
            if found := re.search(r" ([1-9]\d*)/\d+ \[.*<.*line", line):
                process.send_signal(signal.SIGINT)
                break
        assert "same command to resume" in process.stderr.read()
    assert process.returncode == 130
    return int(found[1])


@pytest.mark.parametrize("remote", [False, True])
def test_the_same_command_resumes_after_ctrl_c(server, tiny_model, tmp_path, remote):
    # Sampled, since a random model's greedy reply loops, and drafts would end the run too soon.
    ask = {"model": "gpt-4", "echo": True, "ignore_eos": True, "temperature": 1, "seed": 0}
    requests = [
        request(n, **ask, max_tokens=-1 if n == 5 else 60) for n in range(400 if remote else 1200)
    ]
    (tmp_path / "in.jsonl").write_bytes(as_file(requests))
    command = ["batch", "in.jsonl", "-o", "out.jsonl", "--model", tiny_model]
    command += ["--url", server.url] * remote
    batches = len(list(server.openai.batches.list()))
    reached = interrupt_midway(*command, cwd=tmp_path)
    assert not (tmp_path / "out.jsonl").exists()
    other = run_headway(*command, "--model=another", cwd=tmp_path)
    assert "had other input or options" in other.stderr

    resumed = run_headway(*command, cwd=tmp_path)
    assert resumed.stdout == f"Wrote out.jsonl: {len(requests) - 1:,} answered, 1 failed.\n"
    assert int(re.search(r"(\d+)/\d+ \[", resumed.stderr)[1]) >= reached
    assert len(list(server.openai.batches.list())) == batches + remote
    written = results(tmp_path / "out.jsonl")
    assert ids(written) == ids(requests)
    assert "max_tokens" in written.pop(5)["error"]["message"]
    assert all(text(each).startswith(f"Line {each['custom_id']}") for each in written)
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}
    assert "has the results already" in run_headway(*command, cwd=tmp_path).stdout


@pytest.mark.parametrize(("model", "key"), [("tiny_model", "choices"), ("tiny_embedder", "data")])
def test_records_are_answered_through_a_template(request, server, tmp_path, model, key):
    (tmp_path / "in.csv").write_text("name;text\nA;tides\nB;the moon\n")
    options = "--template=About {text}", "--max-tokens=2", f"--url={server.url}/v1"
    model = f"--model={request.getfixturevalue(model)}"
    assert (
        run_headway("batch", "in.csv", "-o", "out", model, *options, cwd=tmp_path).returncode == 0
    )
    written = results(tmp_path / "out")
    assert ids(written) == ["1", "2"]
    assert written[1]["input"] == {"name": "B", "text": "the moon"}
    assert written[1]["response"]["body"][key]
    assert server.openai.batches.list().data[0].metadata["name"] == "in.csv"


def test_a_run_resumes_though_its_input_would_now_be_refused(server, tmp_path):
    """Version 0.1.0 read this file as CSV. To give --quoting would begin another run."""
    (path := tmp_path / "in.tsv").write_text('id\ttext\n7\t"a\n3\tb"\n5\tc\n')
    begun = OutputFile(tmp_path / "out", fingerprint(path, None, "{text}", None, 1, None, None))
    with begun.locked():
        records = RecordFile(path, None, PromptOptions("{text}", None, 1, None), is_quoted=True)
        file, endpoint = records.requests(None, begun.folder)
        submit(server, file.read_bytes(), endpoint, metadata={"headway_run": begun.begin_run()})
    options = "--template={text}", "--max-tokens=1", f"--url={server.url}"
    resumed = run_headway("batch", "in.tsv", "-o", "out", *options, cwd=tmp_path)
    assert resumed.stdout == "Wrote out: 2 answered, 0 failed.\n"


def test_quoting_settles_a_file_that_can_be_read_in_two_ways(server, tmp_path):
    (tmp_path / "in.tsv").write_text('id\ttext\n7\t"a\n3\tb\n9\tc"\n5\td\n')
    options = "--template={text}", "--max-tokens=1", f"--url={server.url}"
    refused = run_headway("batch", "in.tsv", "-o", "out", *options, cwd=tmp_path)
    assert (refused.returncode, "--quoting none" in refused.stderr) == (1, True)
    run_headway("batch", "in.tsv", "-o", "out", *options, "--quoting=none", cwd=tmp_path)
    assert [each["input"]["text"] for each in results(tmp_path / "out")] == ['"a', "b", 'c"', "d"]


@pytest.mark.parametrize(
    ("content", "output", "cause"),
    [
        (as_file([request("a")]), "notes", "notes exists, and is not this command's output"),
        (as_file([request("a")]), "in", "in exists"),
        (as_file([request("a")]), ".", ". exists"),
        (as_file([request("a")]), "nowhere/out", "No such file"),
        (as_file([request("a", model="x")]), "out", "'x' is not served"),
        (b"text\ntides\n", "out", "give --template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_one_line_and_changes_nothing(server, tmp_path, content, output, cause):
    files = {"in": content, "notes": b"mine"}
    for name, held in files.items():
        (tmp_path / name).write_bytes(held)
    result = run_headway("batch", "in", "-o", output, f"--url={server.url}", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_a_users_folder_with_the_name_of_a_runs_is_left_alone(tmp_path):
    (notes := tmp_path / "out.headway" / "notes").parent.mkdir()
    notes.touch()
    refused = pytest.raises(InvalidRequest, match="is not this command's")
    with refused, OutputFile(tmp_path / "out", "fingerprint").locked():
        pass
    assert notes.exists()
