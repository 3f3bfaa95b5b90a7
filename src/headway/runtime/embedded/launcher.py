"""A clean process that forks workers, and removes all trace of the runtime when its driver ends.

Workers never fork from the driver itself, whose threads, locks and memory they would inherit.

A service manager sends SIGTERM to all of a service's processes at once, and the driver then needs
its workers while it drains. So on SIGTERM the launcher only leaves a marker. A worker that finds
the marker carries on. A worker that does not was signalled alone, and ends.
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
from enum import IntEnum, auto
from pathlib import Path
from typing import NoReturn

from headway.runtime.rpc.object_files import remove_spilled

REQUEST = struct.Struct("<Bq")
"""A `LauncherRequest` and a pid. Descriptors must travel beside it, which no link can do."""
MARKER_SECONDS = 90
"""How long the marker counts, which is how long systemd gives a service to stop."""
MARKER_WAIT_SECONDS = 1
"""How long a worker looks for the marker, since it may get the signal before the launcher."""
_MARKER = "terminating"  # a folder, which takes no descriptor to make or to find


class LauncherRequest(IntEnum):
    FORK_WORKER = auto()  # with a socket and a pipe of permits; if the fork fails, they are closed
    ADOPT_WORKER = auto()  # a dead launcher's worker, to be killed when the driver ends
    FORGET_WORKER = auto()  # an adopted worker has died, so its pid may be reused


def main() -> NoReturn:
    """Cleans up only once the driver has ended. If the launcher dies, a new one takes over."""
    control, folder = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    workers = set(map(int, sys.argv[3:]))
    _WorkerLauncher(control, folder, workers).serve()
    clean_up(workers, folder)
    os._exit(0)


class _WorkerLauncher:
    def __init__(self, control: socket.socket, folder: Path, workers: set[int]) -> None:
        signal.signal(signal.SIGTERM, lambda *_: _leave_marker(folder))
        for number in (signal.SIGCHLD, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        # The kernel sends SIGHUP to a stopped launcher whose driver dies.
        self._on_hang_up = signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._control = control
        self._folder = folder
        self._workers = workers
        self._signals, self._signal_writer = socket.socketpair()

    def serve(self) -> None:
        """Returns when the driver's socket closes."""
        # Imported after the signal handlers are set, and before any fork, so workers start at once.
        from headway.runtime.embedded import worker

        self._worker_main = worker.main
        gc.freeze()  # workers then neither walk nor copy what they inherit
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        while True:
            if self._signals in select.select([self._control, self._signals], [], [])[0]:
                self._signals.recv(4096)
                self._reap()
                continue
            request, descriptors, _, _ = socket.recv_fds(self._control, REQUEST.size, 2)
            if not request:
                signal.set_wakeup_fd(-1)
                return
            match REQUEST.unpack(request):
                case LauncherRequest.FORK_WORKER, _:
                    self._fork_worker(*descriptors)
                case LauncherRequest.ADOPT_WORKER, pid:
                    self._workers.add(pid)
                case LauncherRequest.FORGET_WORKER, pid:
                    self._workers.discard(pid)

    def _fork_worker(self, connection: int, permits: int) -> None:
        with socket.socket(fileno=connection) as sock, io.FileIO(permits), suppress(OSError):
            if pid := os.fork():
                self._workers.add(pid)
                os.setpgid(pid, pid)  # here too, or a kill could come before the group exists
                return
            try:
                self._become_worker()
                os.set_inheritable(connection, False)
                os.set_inheritable(permits, False)
                self._worker_main(sock, permits)
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            finally:
                os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):  # there are no children
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._workers.discard(pid)
                kill_group(pid)

    def _become_worker(self) -> None:
        os.setpgid(0, 0)  # a group, not a session: under autogroup scheduling, setsid defeats nice
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, self._on_hang_up)
        _outlast_shared_sigterm(self._folder)
        for inherited in (self._control, self._signals, self._signal_writer):
            inherited.close()


def kill_group(pid: int) -> None:
    """Ends a worker, and any processes that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def clean_up(workers: Collection[int], folder: Path) -> None:
    for pid in workers:
        kill_group(pid)
    for pid in workers:
        with suppress(ChildProcessError):  # an adopted worker is no child
            os.waitpid(pid, 0)
    remove_spilled(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _leave_marker(folder: Path) -> None:
    with suppress(OSError):
        (folder / _MARKER).mkdir(exist_ok=True)
        os.utime(folder / _MARKER)


def _outlast_shared_sigterm(folder: Path) -> None:
    """Sets a worker's handler. Ignoring the signal would not do: subprocesses inherit that."""
    forking = threading.local()

    def handle(*_: object) -> None:
        give_up_at = time.monotonic() + MARKER_WAIT_SECONDS
        while not _has_marker(folder):
            if time.monotonic() > give_up_at:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.005)

    # SIGTERM is blocked during a fork, or a child that is terminated at once would lose the signal.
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


def _has_marker(folder: Path) -> bool:
    try:
        return time.time() - (folder / _MARKER).stat().st_mtime < MARKER_SECONDS
    except OSError:
        return False
