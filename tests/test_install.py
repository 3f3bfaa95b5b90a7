"""A wheel and a git URL each install outside the checkout, without torch, and serve."""

import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as it would be committed, in a repository of its own."""
    copy = tmp_path / "repository"
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).exists(), names.splitlines()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", *identity, "commit", "--no-gpg-sign", "--message", "test", cwd=copy)
    return copy


def wheel(repository):
    run(sys.executable, "-m", "build", cwd=repository)  # by way of the source archive
    (built,) = (repository / "dist").glob("*-abi3-*.whl")
    return built


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_serves(tmp_path, repository, tiny_model, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("venv/bin/pip", "install", source(repository), cwd=tmp_path)
    shutil.rmtree(repository)
    assert "torch" not in run("venv/bin/pip", "list", cwd=tmp_path)

    command = ["venv/bin/headway", "serve", tiny_model, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                reply = client.completions.create(
                    model=str(tiny_model), prompt="Hello", extra_body={"ignore_eos": True}
                )
            for path in ("", "/static/main.js"):
                assert httpx.get(f"{url}/dashboard{path}").status_code == 200
        finally:
            server.terminate()
    assert reply.usage.completion_tokens == 16
