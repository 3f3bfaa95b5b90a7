"""Runs this folder's tests in a network that has only loopback, since the programs report usage.

There the tests also have the manual's ports to themselves.
"""

import sys
from pathlib import Path

import pytest

from benchmarks.isolation import bring_up_loopback, exec_isolated

FOLDER = Path(__file__).parent

if sys.argv[1:2] != ["--isolated"]:
    exec_isolated(__package__, "--isolated", *sys.argv[1:])
bring_up_loopback()
sys.exit(pytest.main([f"--confcutdir={FOLDER}", str(FOLDER), *sys.argv[2:]]))
