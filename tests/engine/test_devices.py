"""The default device, on machines that are made to look as if they had a GPU or none."""

import subprocess
import sys
from unittest.mock import patch

import pytest

from headway.backends.cpu import CpuBackend
from headway.device.turn import SoleTurn
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.exceptions import OutOfMemoryError


@pytest.fixture
def driver(monkeypatch, tmp_path):
    monkeypatch.setattr("headway.engine.devices.DRIVER_FILES", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def gpu(driver):
    """Gives the stand-in for the GPU's backend."""
    with (
        patch("headway.backends.torch.device.open_device"),
        patch("headway.engine.loading._create_torch_backend") as backend,
    ):
        yield backend


def device_taken(model, **options):
    taken = []
    load(model, EngineOptions(**options), lambda device: taken.append(device) or SoleTurn())
    return taken.pop()


def test_a_gpu_is_taken_unasked(gpu, tiny_model, caplog):
    gpu.side_effect = lambda checkpoint, options, device: CpuBackend(checkpoint, options)
    assert device_taken(tiny_model) == "cuda"
    assert device_taken(tiny_model, device="cpu") == "cpu"
    assert not caplog.messages


def test_a_gpu_that_fails_to_load_is_left_unless_it_was_asked_for(gpu, tiny_model, caplog):
    gpu.side_effect = OutOfMemoryError("it is\nfull")
    with patch("torch.cuda.empty_cache") as give_back:
        assert device_taken(tiny_model) == "cpu"
    give_back.assert_called_once()
    assert caplog.messages == ["Running on the CPU: the GPU could not load the model (it is full)."]
    with pytest.raises(OutOfMemoryError):
        device_taken(tiny_model, device="cuda")


def test_a_gpu_that_torch_cannot_use_is_left(driver, tiny_model, caplog):
    with patch("torch.version.cuda", None):
        assert device_taken(tiny_model) == "cpu"
    (line,) = caplog.messages
    assert "needs a CUDA build of torch" in line


@pytest.mark.parametrize(
    ("machine", "options", "said"),
    [
        ("devices.DRIVER_FILES = []", "", ""),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "", ""),
        ("pass", "quantize='int8'", "Running on the CPU: weights stay quantised only there.\n"),
        (
            "pass",
            "kv_cache_dtype='int8'",
            "Running on the CPU: the KV cache can be int8 only there.\n",
        ),
        (
            "sys.modules['triton'] = None",
            "",
            "Running on the CPU: the GPU needs the extra `torch`: "
            "in a clone, pip install '.[torch]'.\n",
        ),
    ],
)
def test_torch_is_not_imported_where_no_gpu_could_be_used(tiny_model, machine, options, said):
    program = (
        "import os, pathlib, sys; from headway.llm import LLM;"
        "from headway.engine import devices;"
        "os.environ.pop('CUDA_VISIBLE_DEVICES', None); devices.DRIVER_FILES = [pathlib.Path()];"
        f"{machine}; LLM(sys.argv[1], {options}); print('torch' in sys.modules)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", program, tiny_model], capture_output=True, text=True, check=True
    )
    assert (ran.stdout, ran.stderr) == ("False\n", said)
