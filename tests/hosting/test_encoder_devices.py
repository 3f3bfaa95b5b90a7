"""Where an encoder's replica runs, and so on which device it takes its turns."""

import asyncio
from contextlib import closing
from unittest.mock import patch

import pytest

from headway.backends.torch.device import open_device
from headway.device.turn import SoleTurn
from headway.exceptions import InvalidRequest, OutOfMemoryError
from headway.hosting.engines import start_engine

STAND_IN = open_device("cpu")


@pytest.fixture
def start(tiny_embedder, tmp_path, monkeypatch):
    """On a machine that seems to have a GPU. Gives the engine's hardware, and its lock's device."""
    locked = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("headway.engine.devices.DRIVER_FILES", [tmp_path])
    monkeypatch.setattr("headway.backends.torch.device.open_device", lambda name: STAND_IN)
    monkeypatch.setattr(
        "headway.hosting.engines.device_lock", lambda _, device: locked.append(device) or SoleTurn()
    )

    def start(stages=None, **settings):
        with closing(asyncio.run(start_engine(tiny_embedder, settings, stages, 0))) as engine:
            return "GPU" if engine.description.startswith(STAND_IN.name) else "CPU", locked[-1]

    return start


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("GPU", "cuda")),
        ({"device": "cuda:1"}, ("GPU", "cuda:1")),
        ({"device": "cpu"}, ("CPU", "cpu")),
        ({"quantize": "int8"}, ("CPU", "cpu")),
        ({"device": "cuda:1,cuda:0", "stages": []}, ("GPU", "cuda:1")),
        ({"device": "cpu:0,cpu:1", "stages": []}, ("CPU", "cpu")),
    ],
    ids=str,
)
def test_an_encoder_takes_turns_on_the_device_that_it_runs_on(start, settings, expected):
    assert start(**settings) == expected


def test_a_full_gpu_is_passed_over_unless_it_was_asked_for(start):
    with patch("headway.backends.torch.encoder.TorchEncoder", side_effect=OutOfMemoryError("full")):
        assert start() == ("CPU", "cpu")
        with pytest.raises(OutOfMemoryError):
            start(device="cuda")


def test_a_bad_option_is_not_blamed_on_the_gpu(start, caplog):
    with pytest.raises(InvalidRequest, match="max_model_len"):
        start(max_model_len=2)
    assert not caplog.messages


def test_int8_is_refused_on_a_gpu(start):
    with pytest.raises(InvalidRequest, match="quantize needs the CPU"):
        start(device="cuda", quantize="int8")
