"""Grammars that cost too much, and a view of the processes that work on them."""

import time
from contextlib import suppress

import psutil

AMBIGUOUS = "start: t\nt: t t | /[a-z ]/"
"""Each mask costs more than the last."""
ENDLESS = "".join(f'r{n} ::= "x" r{n + 1}\n' for n in range(12_000))
ENDLESS = f'root ::= r0\n{ENDLESS}r12000 ::= "y"'
"""It compiles for many seconds, in little memory."""


def chain_of_references(length=480, depth=8):
    def link(n):
        schema = {"$ref": f"#/$defs/{n + 1}"}
        for _ in range(depth):
            schema = {"type": "object", "properties": {"a": schema}}
        return schema

    return {"$ref": "#/$defs/0", "$defs": {f"{n}": link(n) for n in range(length)} | {length: {}}}


def launchers(pid=None):
    found = set()
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            if "grammars.worker" in " ".join(child.cmdline()):
                found.add(child)
    return found


def busy_worker(pid):
    """One that has been at it for longer than any quick compile."""
    for launcher in launchers(pid):
        for worker in launcher.children():
            with suppress(psutil.Error):
                if sum(worker.cpu_times()[:2]) > 0.4:
                    return worker
    return None


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def until(condition):
    for _ in range(30_000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError("it never happened")


def cpu_seconds_at_end(process):
    seconds = 0
    while not is_gone(process):
        with suppress(psutil.Error):
            seconds = sum(process.cpu_times()[:2])
        time.sleep(0.01)
    return seconds
