"""Runs this folder's tests on plain Ray, which shows that what they expect is Ray's behaviour.

Ray's head calls cloud metadata addresses, so the tests get a network that has only loopback.
"""

import os
import sys
from pathlib import Path

import pytest

from benchmarks.isolation import bring_up_loopback, exec_isolated

if sys.argv[1:2] != ["--isolated"]:
    exec_isolated(__package__, "--isolated", *sys.argv[1:])
bring_up_loopback()
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
arguments = sys.argv[2:]
chosen = any(each.startswith("tests/") for each in arguments)
sys.exit(
    pytest.main(["--plain-ray", *arguments, *([] if chosen else [str(Path(__file__).parent)])])
)
