import signal
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from headway.checkpoints import Checkpoint
from tests.tiny import FIM_TOKENS, add_tokens, write_checkpoint
from tests.tiny_encoders import write_causal_embedder, write_encoder

collect_ignore = ["clients"]  # `make test-clients` runs those

# A test passes or fails alike on every run, however busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=["too_slow"],
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--plain-ray", action="store_true", help="set by `python -m tests.ray_api`")


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory: pytest.TempPathFactory):
    """No test may touch the user's own batch jobs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(folder := tmp_path_factory.mktemp("data")))
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random Llama. All tests share the folder, so none may change it."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_coder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The random Llama with Qwen's FIM tokens, which are not marked special."""
    return add_tokens(write_checkpoint(tmp_path_factory.mktemp("coder")), FIM_TOKENS, special=False)


@pytest.fixture(scope="session")
def published(tmp_path_factory: pytest.TempPathFactory):
    """Gives the folder of a case in `tests.published`. Tests share it, so none may change it."""
    return cache(lambda case: case.write(tmp_path_factory.mktemp(case.name)))


@pytest.fixture(scope="session")
def real_model() -> str:
    """The name of a trained chat model, which is now in the hub's cache."""
    return Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct").name


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A random BERT. All tests share the folder, so none may change it."""
    return write_encoder(tmp_path_factory.mktemp("embedder"), "embedder")


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_encoder(tmp_path_factory.mktemp("reranker"), "reranker")


@pytest.fixture(scope="session")
def tiny_causal_embedder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_causal_embedder(tmp_path_factory.mktemp("causal"))


@pytest.fixture(scope="session")
def shared_ray():
    import ray

    from headway.runtime.ray import internals
    from headway.testing import Cluster
    from tests.runtime.conftest import MACHINE
    from tests.runtime.shared_ray import SharedRay

    with Cluster(True, MACHINE | {"object_store_memory": 500 * 2**20}) as cluster:
        internals.load_token()
        with internals.on_loopback():
            connection = ray.init(cluster.address)
        with connection:
            yield SharedRay(cluster.address)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that start Ray run in one process, beside the rest in another.

    A process has one connection to Ray, so those that share one go last. The installs are slow and
    need neither process's state, so they go to whichever process finishes first.
    """

    def shares_ray(item):
        return hasattr(item, "callspec") and item.callspec.params.get("runtime") == "ray"

    items.sort(key=shares_ray)
    for item in items:
        if uses_ray := shares_ray(item) or item.path.parent.name == "cluster":
            item.add_marker(pytest.mark.ray)
        group = "install" if item.path.name == "test_install.py" else "local"
        item.add_marker(pytest.mark.xdist_group("ray" if uses_ray else group))
