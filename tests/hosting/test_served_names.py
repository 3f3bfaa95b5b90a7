"""One served name stands for one model."""

import shutil

import pytest

from headway import exceptions, serve
from tests.deployments.conftest import http, port, runtime
from tests.runtime.conftest import embedded_only
from tests.server.process import run_headway, serving
from tests.tiny import write_checkpoint

__all__ = ["http", "port", "runtime"]

GREEDY = {"prompt": "Hello", "max_tokens": 12, "temperature": 0, "ignore_eos": True}


@serve.deployment
class Pair:
    def __init__(self, first, second):
        pass


def text(reply):
    return reply["choices"][0]["text"]


@embedded_only
def test_another_model_of_the_same_name_is_refused(runtime, tiny_model, tiny_embedder):
    first = serve.model(tiny_model, served_model_name="m")
    serve.run(first)
    clash = f"the model name 'm' would stand for both {tiny_model} and "
    with pytest.raises(exceptions.DeploymentFailedError, match=f"{clash}{tiny_embedder}; rename"):
        serve.run(serve.model(tiny_embedder, served_model_name="m"), name="second")
    with pytest.raises(exceptions.DeploymentFailedError, match=f"{clash}{tiny_model} in int8"):
        serve.run(Pair.bind(first, serve.model(tiny_model, served_model_name="m", quantize="int8")))
    assert [each["app"] for each in serve.status()["deployments"]] == ["default"]


@embedded_only
def test_of_one_model_in_two_apps_the_newer_files_answer(runtime, tiny_model, tmp_path, port, http):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    old = serve.run(serve.model(folder), name="old", port=port)
    shutil.rmtree(folder)
    new = serve.run(serve.model(write_checkpoint(folder, seed=7)), name="new")
    answers = [text(each.completions.remote(GREEDY).result()) for each in (old, new)]
    assert answers[0] != answers[1] == text(http.post("/v1/completions", json=GREEDY).json())


def test_two_upstreams_that_list_one_name_are_refused(tiny_model):
    with serving(tiny_model) as engine:
        urls = engine.url, engine.url.replace("127.0.0.1", "localhost")
        refused = run_headway("serve", "--port=0", *(f"--upstream={url}/v1" for url in urls))
    assert refused.returncode == 1
    assert "the upstream model name 'model' would stand for both" in refused.stderr
