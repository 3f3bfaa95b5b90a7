import pytest

from tests.server.process import serving_all


@pytest.fixture(scope="package")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="package")
def server(tiny_model, tiny_embedder, data_dir):
    flags = f"--data-dir={data_dir}", "--max-num-seqs=8"
    with serving_all(tiny_model, tiny_embedder, *flags) as server:
        yield server
