"""Starts workers and talks to them, from the process that has the engine. Nothing here blocks."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from weakref import WeakSet

from headway.engine.grammars.messages import (
    HEADER,
    START,
    WORKER_BYTES,
    CompileRequest,
    MaskRequest,
    MaskResponse,
    Tokens,
    WorkerMessage,
    frame,
)
from headway.exceptions import InvalidRequest

_BOOT = f"""import signal, sys
for number in signal.SIGINT, signal.SIGTERM: signal.signal(number, signal.SIG_IGN)
sys.path = [{str(Path(__file__).parents[3])!r}, *sys.path, *sys.argv[3:]]
from {__package__}.worker import main; main()"""
"""It ignores the signals that stop a server, since replies must go on while the server drains."""
_NO_THREADS = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
"""The launcher forks, and a fork would lose these libraries' threads."""

_connections = WeakSet[socket.socket]()


def _connect() -> tuple[socket.socket, socket.socket]:
    """Our end, and the other process's."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    _connections.add(ours)
    return ours, theirs


def _disconnect() -> None:
    """A forked child finds its parent's launchers and workers lost, and so starts its own."""
    for connection in _connections:
        if connection.fileno() >= 0:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                os.dup2(ours.fileno(), connection.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_disconnect)


class GrammarLauncher:
    """Has workers forked by a process that starts when first needed, and again if it dies."""

    def __init__(self, vocabulary: Callable[[], bytes]) -> None:
        """`vocabulary` gives the arguments of `GrammarCompiler`, pickled."""
        self._vocabulary = vocabulary
        self._control: socket.socket | None = None

    def __del__(self) -> None:
        if self._control:
            self._control.close()

    def launch(self) -> socket.socket:
        """A connection to a new worker, which closes if the worker is lost."""
        ours, theirs = _connect()
        with theirs:
            if not self._send(theirs):
                self._start()
                self._send(theirs)
        return ours

    def _send(self, connection: socket.socket) -> bool:
        with suppress(BrokenPipeError, ConnectionResetError):
            return bool(
                self._control and socket.send_fds(self._control, [b"!"], [connection.fileno()])
            )
        return False

    def _start(self) -> None:
        if self._control:
            self._control.close()
        vocabulary = self._vocabulary()
        self._control, theirs = _connect()
        with theirs:
            arguments = map(str, [theirs.fileno(), os.getpid(), *sys.path])
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _NO_THREADS,
            )
        for work in partial(process.communicate, vocabulary), partial(_kill_if_stopped, process):
            Thread(target=work, name="headway-grammars", daemon=True).start()


def _kill_if_stopped(process: "subprocess.Popen[bytes]") -> None:
    """A stopped launcher would hold its socket open, so that no other could start."""
    with suppress(ChildProcessError):  # `communicate` has reaped it
        if os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
            process.kill()


class WorkerLost(Exception):
    """The worker was killed from outside, or could not start. Another may succeed."""


class GrammarRefused(Exception):
    """The grammar is at fault, and the worker is of no more use. The text says why."""


class OutOfTime(GrammarRefused):
    """The grammar passed a limit on CPU time."""


class GrammarWorker:
    """The connection to a worker. For one thread at a time, and one request at a time."""

    def __init__(self, connection: socket.socket, compile: CompileRequest) -> None:
        self.has_compiled = False
        self.memory = 0
        self.ended: list[int] = []
        """The keys of replies that the worker has yet to be told to forget."""
        self._socket = connection
        self._compile = compile
        self._unsent = memoryview(b"")
        self._received = bytearray()

    def __del__(self) -> None:
        self._socket.close()

    def ask(self, tokens: Tokens, seconds: float, drafts: Tokens | None = None) -> None:
        compile = None if self.has_compiled else self._compile
        request = MaskRequest(tokens, drafts or {}, self.ended, seconds, compile)
        self._unsent, self.ended = memoryview(frame(request)), []
        self._send()

    def answer(self) -> MaskResponse | None:
        """None until it has come. Raises `WorkerLost`, `GrammarRefused` or `InvalidRequest`."""
        self._send()
        message = self._receive()
        if isinstance(message, InvalidRequest):
            raise message
        if isinstance(message, signal.Signals):
            raise self._refusal(message)
        if message:
            if START in message.masks and (problem := message.masks[START].problem):
                raise GrammarRefused(problem)
            self.memory, self.has_compiled = message.memory, True
        return message

    def close(self) -> None:
        """The launcher then kills the worker, whatever it is doing."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a native fork may have a copy
        self._socket.close()

    def _send(self) -> None:
        if self._unsent:
            with suppress(OSError):  # the socket is full, or `_receive` will find it closed
                self._unsent = self._unsent[self._socket.send(self._unsent) :]

    def _receive(self) -> WorkerMessage | None:
        data, start = self._received, HEADER.size
        while len(data) < start or len(data) < (end := start + HEADER.unpack_from(data)[0]):
            try:
                piece = self._socket.recv(2**16)
            except BlockingIOError:
                return None
            except OSError:
                raise WorkerLost from None
            if not piece:
                raise WorkerLost
            data += piece
        message: WorkerMessage = pickle.loads(data[start:end])
        del data[:end]
        return message

    def _refusal(self, number: int) -> GrammarRefused:
        if number == signal.SIGABRT:
            return GrammarRefused(f"it needs more than {WORKER_BYTES >> 20} MiB of memory")
        if number != signal.SIGPROF:
            return GrammarRefused("it nests too deeply, counting what its references lead to")
        if self.has_compiled:
            return OutOfTime(f"one token's mask takes more than {self._compile.mask_seconds:g} s")
        return OutOfTime(f"it takes more than {self._compile.seconds:g} s to compile")


def wait(workers: Iterable[GrammarWorker], seconds: float) -> list[GrammarWorker]:
    """The workers whose `answer` is worth calling, as soon as there are any."""
    poller, by_descriptor = select.poll(), {}
    for worker in workers:
        by_descriptor[worker._socket.fileno()] = worker
        poller.register(worker._socket, select.POLLIN | select.POLLOUT * bool(worker._unsent))
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]
