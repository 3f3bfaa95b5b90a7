"""A clean process that forks workers, and removes all trace of the runtime when its program ends.

Workers never fork from the program itself, whose threads, locks and memory they would inherit.
"""

import gc
import io
import os
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from headway.runtime.embedded.termination import leave_mark, outlast_shared_sigterm

REQUEST = struct.Struct("<cq")
"""What the program sends: one of the following, and a pid."""
FORK = b"!"
"""It comes with the new worker's connection and permits."""
ADOPT, FORGET = b"+", b"-"
"""For a worker that an earlier launcher forked."""


def kill_group(pid: int) -> None:
    """Ends a worker, and any processes that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def clean_up(workers: Collection[int], folder: Path) -> None:
    for pid in workers:
        kill_group(pid)
    for pid in workers:
        with suppress(ChildProcessError):  # it was adopted
            os.waitpid(pid, 0)
    shutil.rmtree(folder, ignore_errors=True)


def main() -> NoReturn:
    """Only the program's end makes it clean up. After any other, a new launcher takes over."""
    control, folder = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    workers = set(map(int, sys.argv[3:]))
    signal.signal(signal.SIGTERM, lambda *_: leave_mark(folder))
    for number in (signal.SIGCHLD, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    # The kernel sends SIGHUP to a stopped launcher whose program dies.
    hang_up = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _serve(control, workers, folder, hang_up)
    clean_up(workers, folder)
    os._exit(0)


def _serve(control: socket.socket, workers: set[int], folder: Path, hang_up: Any) -> None:
    from headway.runtime.embedded import worker  # once, here, so that a fork starts at once

    gc.freeze()  # workers then neither walk nor copy what they inherit
    signals, signalled = socket.socketpair()
    signalled.setblocking(False)
    signal.set_wakeup_fd(signalled.fileno(), warn_on_full_buffer=False)
    while True:
        if signals in select.select([control, signals], [], [])[0]:
            signals.recv(4096)
            _reap(workers)
            continue
        request, descriptors, _, _ = socket.recv_fds(control, REQUEST.size, 2)
        if not request:
            signal.set_wakeup_fd(-1)
            return
        kind, pid = REQUEST.unpack(request)
        if kind == ADOPT:
            workers.add(pid)
        elif kind == FORGET:
            workers.discard(pid)
        else:
            connection, permits = socket.socket(fileno=descriptors[0]), io.FileIO(descriptors[1])
            with connection, permits, suppress(OSError):
                if pid := os.fork():
                    workers.add(pid)
                    os.setpgid(pid, pid)  # here too, or a kill could come before the group exists
                    continue
                try:
                    _leave_launcher(folder, hang_up, control, signals, signalled)
                    connection.set_inheritable(False)
                    os.set_inheritable(permits.fileno(), False)
                    worker.main(connection, permits.fileno())
                except BaseException:
                    traceback.print_exc(file=sys.__stderr__)
                finally:
                    os._exit(1)


def _reap(workers: set[int]) -> None:
    with suppress(ChildProcessError):  # it has no children
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            workers.discard(pid)
            kill_group(pid)


def _leave_launcher(folder: Path, hang_up: Any, *inherited: socket.socket) -> None:
    os.setpgid(0, 0)  # a group, not a session: under autogroup scheduling, setsid defeats nice
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, hang_up)
    outlast_shared_sigterm(folder)
    for each in inherited:
        each.close()
