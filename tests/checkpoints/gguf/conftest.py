import pytest

from tests.tiny_gguf import convert


@pytest.fixture(scope="session")
def llama(tiny_model):
    return convert(tiny_model)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
