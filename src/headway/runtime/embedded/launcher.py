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
import threading
import time
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

MARK_SECONDS = 90
"""How long the mark counts, which is how long systemd gives a program to stop."""
WAIT_SECONDS = 1
"""How long a worker looks for the mark, since it may have had the signal before the launcher."""
_MARK = "terminating"  # a folder, which takes no descriptor to make or to find


def leave_mark(folder: Path) -> None:
    with suppress(OSError):
        (folder / _MARK).mkdir(exist_ok=True)
        os.utime(folder / _MARK)


def outlast_shared_sigterm(folder: Path) -> None:
    """For a worker. It sets a handler, since its subprocesses would inherit an ignored signal."""
    forking = threading.local()

    def handle(*_: object) -> None:
        give_up_at = time.monotonic() + WAIT_SECONDS
        while not _is_marked(folder):
            if time.monotonic() > give_up_at:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.005)

    # Blocked over a fork, or a child that is terminated at once would lose the signal.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_default)


def _is_marked(folder: Path) -> bool:
    try:
        return time.time() - (folder / _MARK).stat().st_mtime < MARK_SECONDS
    except OSError:
        return False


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
