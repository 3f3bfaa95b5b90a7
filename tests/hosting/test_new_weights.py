"""A model's files are replaced, and it is deployed again under the same name."""

import os
import shutil
import signal
from unittest.mock import patch

import pytest

from headway import serve
from headway.deployments.graph.build import build
from headway.exceptions import CheckpointError
from headway.hosting import fingerprints
from headway.hosting.fingerprints import require_unchanged
from headway.llm import LLM, SamplingParams
from tests.deployments.conftest import replicas
from tests.runtime.conftest import embedded_only, eventually
from tests.tiny import write_checkpoint
from tests.tiny_gguf import convert

pytestmark = pytest.mark.usefixtures("runtime")

ASK = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def served(model, **options):
    llm = serve.run(serve.model(model, served_model_name="llm", **options))
    return llm.completions.remote(prompt="Hello", **ASK).result()["choices"][0]["text"]


def pids():
    return sorted(r["pid"] for each in serve.status()["deployments"] for r in each["replicas"])


def overwrite(path, content):
    """In place, with the same size and the same time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        assert file.write(content) == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def newer(tmp_path_factory, tiny_model):
    """Other weights than `tiny_model`'s, and their reply."""
    folder = write_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)
    old, new = (
        LLM(model).generate("Hello", SamplingParams(**ASK))[0].outputs[0].text
        for model in (tiny_model, folder)
    )
    assert old != new
    return folder, new


@pytest.mark.parametrize(
    ("runtime", "stages"), [("embedded", 1), ("embedded", 2), ("ray", 1)], indirect=["runtime"]
)
def test_only_new_weights_replace_the_replicas(tmp_path, tiny_model, newer, stages):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    old, first = served(folder, stages=stages), pids()
    (folder / "trainer_state.json").write_text("{}")
    assert (served(folder, stages=stages), pids()) == (old, first)

    overwrite(folder / "model.safetensors", (newer[0] / "model.safetensors").read_bytes())

    assert served(folder, stages=stages) == newer[1]


@embedded_only
def test_a_split_models_files_are_read_once_for_each_run(tiny_model):
    with patch.object(fingerprints, "_read", wraps=fingerprints._read) as read:
        app, _ = build(serve.model(tiny_model, stages=2), "app", to_run=True)
    assert (len(app.deployments), read.call_count) == (3, 1)


@embedded_only
def test_a_relative_path_is_taken_from_the_working_directory(tiny_model, newer, monkeypatch):
    monkeypatch.chdir(tiny_model)
    served(".")
    monkeypatch.chdir(newer[0])
    assert served(".") == newer[1]


@embedded_only
def test_a_newer_revision_in_the_hubs_cache_is_served(tmp_path, tiny_model, newer):
    repository, old, new = tmp_path / "models--acme--tiny", "a" * 40, "b" * 40
    for commit, folder in [(old, tiny_model), (new, newer[0])]:
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    variables = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    options = {"ray_actor_options": {"runtime_env": {"env_vars": variables}}}

    (repository / "refs/main").write_text(old)
    assert (served("acme/tiny", **options), pids()) == (served("acme/tiny", **options), pids())
    (repository / "refs/main").write_text(new)
    assert served("acme/tiny", **options) == newer[1]


@embedded_only
def test_a_stage_does_not_come_back_with_other_weights_than_the_rest(tmp_path, tiny_model, newer):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    served(folder, stages=2)
    shutil.copy(newer[0] / "model.safetensors", folder)

    os.kill(replicas("llm/stage-1")[0], signal.SIGKILL)

    errors = eventually(lambda: [d["error"] for d in serve.status()["deployments"] if d["error"]])
    assert "model.safetensors is not the one that its other stages" in errors[0]
    assert served(folder, stages=2) == newer[1]


@embedded_only
def test_a_change_to_any_part_of_a_gguf_file_is_seen(tmp_path, tiny_model):
    convert(tiny_model).stored_as("F16").write(tmp_path / "tiny.gguf", split_max_tensors=20)
    first, second = sorted(tmp_path.glob("*.gguf"))
    with require_unchanged(first):
        (tmp_path / "other.gguf").touch()
    with (
        pytest.raises(CheckpointError, match="changed while they were read"),
        require_unchanged(first),
    ):
        shutil.copy(second, tmp_path / "copy").replace(second)
