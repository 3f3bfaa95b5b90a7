"""The driver's side of the launcher: it asks for workers, and replaces a launcher that dies."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from headway.runtime.embedded import launcher
from headway.runtime.embedded.launcher import REQUEST, LauncherRequest, clean_up, kill_group
from headway.runtime.loop import Loop

RESTART_SECONDS = 1.0
"""The least time between two launchers' starts, unless a worker is needed sooner."""
_ROOT = str(Path(__file__).parents[3])
_BOOT = f"import sys; sys.path.insert(0, {_ROOT!r}); from {launcher.__name__} import main; main()"

logger = logging.getLogger("headway.runtime.embedded.launching")


class LauncherClient:
    """Closing the launcher's socket, as the kernel does for a killed driver, ends every worker.

    Only `close` waits for the process. The other methods need the loop's lock held.
    """

    def __init__(self, loop: Loop, folder: Path) -> None:
        self._loop = loop
        self._folder = folder
        self._environment = dict(os.environ)
        self._workers: set[int] = set()  # the pids of the started workers
        self._orphans: set[int] = set()  # the workers whose own launcher has died
        self._socket: socket.socket | None = None
        self._start()

    def launch(self, permits: int) -> tuple[socket.socket, int]:
        """Returns a connection to a new worker, and its launcher's pid. The worker gets `permits`.

        Raises `OSError` if the launcher cannot be asked. If the fork fails, the connection closes.
        """
        control = self._socket or self._start()
        request = REQUEST.pack(LauncherRequest.FORK_WORKER, 0)
        ours, theirs = socket.socketpair()
        try:
            socket.send_fds(control, [request], [theirs.fileno(), permits])
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
        return ours, self._process.pid

    def wake(self) -> None:
        """Continues the launcher, in case it has been stopped."""
        self._process.send_signal(signal.SIGCONT)

    def worker_started(self, pid: int, parent: int) -> None:
        self._workers.add(pid)
        if not (self._socket and parent == self._process.pid):
            self._orphans.add(pid)
            self._tell(LauncherRequest.ADOPT_WORKER, pid)

    def worker_lost(self, pid: int) -> None:
        self._workers.discard(pid)
        if pid in self._orphans:  # no launcher hears of its death
            self._orphans.remove(pid)
            kill_group(pid)
            self._tell(LauncherRequest.FORGET_WORKER, pid)

    def close(self) -> None:
        """Call it once the loop has closed, and so has closed the launcher's socket."""
        self.wake()
        if self._process.wait():
            clean_up(self._workers, self._folder)

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        arguments = map(str, (theirs.fileno(), self._folder, *self._orphans))
        try:
            # In a group of its own, so that Ctrl-C reaches only the driver.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                process_group=0,
            )
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
        ours.setblocking(False)
        self._socket, self._started_at = ours, time.monotonic()
        self._loop.watch(ours, self._check)
        return ours

    def _check(self, events: int) -> None:
        """The launcher writes nothing, so its socket is readable only once it has died."""
        assert self._socket
        try:
            self._socket.recv(1)
        except BlockingIOError:
            return
        except OSError:
            pass
        self._replace()

    def _replace(self) -> None:
        assert self._socket
        self._process.kill()  # before its socket closes, which would make it end the workers
        status = self._process.wait()
        self._loop.forget(self._socket)
        self._socket, self._orphans = None, set(self._workers)
        logger.warning("The runtime's launcher ended with status %d; starting another", status)
        self._loop.at(self._started_at + RESTART_SECONDS, self._restart)

    def _restart(self) -> None:
        try:
            if self._socket is None:
                self._start()
        except OSError:
            self._loop.at(time.monotonic() + RESTART_SECONDS, self._restart)

    def _tell(self, request: LauncherRequest, pid: int) -> None:
        if self._socket:
            try:
                self._socket.send(REQUEST.pack(request, pid))
            except OSError:  # the next launcher is told of all the orphans when it starts
                self._replace()
