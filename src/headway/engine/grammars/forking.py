"""Inside the launcher, which holds a model's vocabulary and forks a worker for each grammar.

It keeps a copy of each worker's socket. By that it sees when the worker's user has hung up, and
tells the user which limit a worker has died of.
"""

import gc
import os
import pickle
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

from headway.engine.grammars.compiler import Compiler
from headway.engine.grammars.messages import Overrun, frame
from headway.engine.grammars.worker import serve

_OVERRUNS = {signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS}


def main() -> NoReturn:
    control, parent = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    with suppress(EOFError, pickle.UnpicklingError):  # the parent has died already
        compiler = Compiler(*pickle.load(sys.stdin.buffer))
        compiler.fault([{"json_schema": {"required": ["a"]}}])  # workers inherit what this sets up
        _Forker(control, compiler).run(parent)
    os._exit(0)


class _Forker:
    def __init__(self, control: socket.socket, compiler: Compiler) -> None:
        self._control = control
        self._compiler = compiler
        self._workers: dict[int, socket.socket] = {}  # by pid, until they are reaped
        self._signals, self._signalled = socket.socketpair()
        self._signalled.setblocking(False)
        self._address_space = psutil.Process().memory_info().vms
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        gc.freeze()  # workers then neither walk nor copy what they inherit

    def run(self, parent: int) -> None:
        """A native fork of the parent may hold its sockets open, so its pid is watched too."""
        while os.getppid() == parent:
            poller = select.poll()
            for each in (self._control, self._signals):
                poller.register(each, select.POLLIN)
            for each in self._workers.values():
                poller.register(each, select.POLLHUP)
            ready = dict(poller.poll(1000))
            for pid in [pid for pid, each in self._workers.items() if each.fileno() in ready]:
                self._kill(pid)
            if self._signals.fileno() in ready:
                self._signals.recv(4096)
                self._reap()
            if self._control.fileno() in ready:
                message, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                if not message:
                    break
                for descriptor in descriptors:
                    self._fork(socket.socket(fileno=descriptor))
        for pid in self._workers:
            os.kill(pid, signal.SIGKILL)

    def _fork(self, connection: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError:
            connection.close()
            return
        if pid:
            self._workers[pid] = connection
            return
        try:
            signal.set_wakeup_fd(-1)
            for each in (self._control, self._signals, self._signalled, *self._workers.values()):
                each.close()
            serve(connection, self._compiler, self._address_space)
        finally:
            os._exit(0)

    def _kill(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        self._workers.pop(pid).close()

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if pid not in self._workers:
                    continue
                if os.WIFSTOPPED(status):  # its replies would wait for ever
                    self._kill(pid)
                    continue
                with self._workers.pop(pid) as connection, suppress(OSError):
                    if os.WIFSIGNALED(status) and (number := os.WTERMSIG(status)) in _OVERRUNS:
                        connection.send(frame(Overrun(number)), socket.MSG_DONTWAIT)
