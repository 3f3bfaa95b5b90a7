from functools import cache

import pytest
import torch

from tests.tiny_transformers import write_transformers_checkpoint


@pytest.fixture(scope="session")
def tiny_architecture(tmp_path_factory):
    """Gives an architecture's folder. All tests share it, so none may change it."""
    return cache(
        lambda model_type: write_transformers_checkpoint(
            tmp_path_factory.mktemp("model"), model_type
        )
    )


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes a second thread only spins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
