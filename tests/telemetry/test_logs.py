import json
import re
import subprocess
import sys

import pytest

PROGRAM = r"""
import logging, sys, threading, warnings
from headway.telemetry import logs
from headway.urgency import Origin, Urgency, adopt_urgency

logs.configure(sys.argv[1], logging.INFO)
mine = logging.getLogger("mine")
mine.debug("too fine")
logging.getLogger("httpx").info("GET http://box/?key=secret")
logging.getLogger("httpx2").info("GET http://hub/weights?signature=secret")

logging.getLogger("library").addHandler(logging.StreamHandler())
logs.take_over("library")
logging.getLogger("library").warning("once")

class Doomed:
    def __del__(self): raise ValueError("in __del__")
Doomed()
(thread := threading.Thread(target=lambda: 1 / 0)).start()
thread.join()
warnings.warn("deprecated")

adopt_urgency(Urgency(origin=Origin("req_1")))
text = "a\nb\r\x1b[0m\x85\u2028\u202e\\n\ud800 日本"
mine.info("%s", text, extra={"who": "x' y=z\n", "size": float("nan"), "level": "forged"})
"""


def lines(format):
    ran = subprocess.run([sys.executable, "-c", PROGRAM, format], capture_output=True, check=True)
    return ran.stderr.decode().splitlines()


def test_text_is_one_line_an_event_whatever_it_holds():
    library, ignored, thread, warning, mine = lines("text")
    assert re.fullmatch(r"[\d-]{10}T[\d:.]{12}Z warning library\[\d+\]: once", library)
    assert ignored.endswith(r"\nValueError: in __del__")
    assert r"A thread failed\nTraceback (most recent call last):\n" in thread
    assert "UserWarning: deprecated" in warning
    assert mine.endswith(
        r" who='x'' y=z\n' size=nan request_id=req_1: a\nb\r\x1b[0m\x85\u2028\u202e\\n\ud800 日本"
    )


def test_json_is_strict_and_keeps_the_text():
    *others, mine = [json.loads(line, parse_constant=pytest.fail) for line in lines("json")]
    assert [each["level"] for each in others] == ["warning", "error", "error", "warning"]
    assert others[2]["traceback"].endswith("\nZeroDivisionError: division by zero")
    assert {name: mine[name] for name in mine.keys() - {"time", "pid"}} == {
        "level": "info",
        "logger": "mine",
        "who": "x' y=z\n",
        "size": "nan",
        "request_id": "req_1",
        "message": "a\nb\r\x1b[0m\x85\u2028\u202e\\n\ud800 日本",
    }
