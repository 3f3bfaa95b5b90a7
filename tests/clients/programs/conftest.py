"""Other projects' programs, set up as the manual says, against a scripted model."""

import socket

import pytest

from tests.clients.programs import settings
from tests.clients.programs.scripted import HYBRID, serving_scripted
from tests.clients.programs.user import User


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if socket.if_nameindex() != [(1, "lo")]:
        pytest.exit("these tests need a network of their own: run python -m tests.clients.programs")


@pytest.fixture
def family():
    return HYBRID


@pytest.fixture
def context():
    return int(settings.CONTEXT)


@pytest.fixture
def model(family, context, tmp_path):
    with serving_scripted(family, tmp_path, settings.MODEL, context) as model:
        yield model


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)
