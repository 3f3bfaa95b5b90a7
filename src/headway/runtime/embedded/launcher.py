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
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_ROOT = str(Path(__file__).parents[3])
_BOOT = f"import sys; sys.path.insert(0, {_ROOT!r}); from {__name__} import main; main()"


class Launcher:
    """The program's end. Closing it, as the kernel does for a killed program, ends every worker."""

    def __init__(self, folder: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, so that Ctrl-C reaches only the program.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), folder],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def launch(self, permits: int) -> socket.socket:
        """A connection to a new worker, which also gets `permits`. It closes if none can start."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(self._socket, [b"!"], [theirs.fileno(), permits])
        return ours

    def abandon(self) -> None:
        self._socket.close()

    def close(self) -> None:
        self._socket.close()
        self._process.wait()


def kill_group(pid: int) -> None:
    """Ends a worker, and any processes that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def main() -> NoReturn:
    control, folder = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    workers: set[int] = set()
    signals, signalled = socket.socketpair()
    try:
        _serve(control, workers, signals, signalled)
    finally:
        for pid in workers:
            kill_group(pid)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _serve(
    control: socket.socket, workers: set[int], signals: socket.socket, signalled: socket.socket
) -> None:
    from headway.runtime.embedded import worker  # once, here, so that a fork starts at once

    gc.freeze()  # workers then neither walk nor copy what they inherit
    signalled.setblocking(False)
    signal.set_wakeup_fd(signalled.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        if signals in select.select([control, signals], [], [])[0]:
            signals.recv(4096)
            while workers and (pid := os.waitpid(-1, os.WNOHANG)[0]):
                workers.remove(pid)
                kill_group(pid)
            continue
        message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not message:
            return
        connection, permits = socket.socket(fileno=descriptors[0]), io.FileIO(descriptors[1])
        with connection, permits, suppress(OSError):
            if pid := os.fork():
                workers.add(pid)
                os.setpgid(pid, pid)  # here too, or a kill could come before the group exists
                continue
            try:
                # A group, not a session: under autogroup scheduling, setsid defeats nice.
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                for inherited in (control, signals, signalled):
                    inherited.close()
                connection.set_inheritable(False)
                os.set_inheritable(permits.fileno(), False)
                worker.main(connection, permits.fileno())
            except BaseException:
                traceback.print_exc(file=sys.__stderr__)
            finally:
                os._exit(1)
