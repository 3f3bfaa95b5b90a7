"""A model's grammar workers, as seen from the engine's process: their pool, the connection to
each, and the launcher that forks them. Only `GrammarPool.matcher` and `wait` block."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from hashlib import blake2b
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NamedTuple
from weakref import WeakSet

from headway.checkpoints import Tokenizer
from headway.engine.chat.conversation import ChatPrompt
from headway.engine.grammars.messages import (
    HEADER,
    START,
    WORKER_BYTES,
    CompileRequest,
    Guess,
    MaskRequest,
    MaskResponse,
    Tokens,
    WorkerMessage,
    frame,
    source_of,
)
from headway.engine.structured_outputs import StructuredOutputsParams
from headway.exceptions import DeadlineExceeded, EngineError, InvalidRequest, TaskCancelledError
from headway.urgency import PriorityClass, Urgency, has_expired

COMPILE_SECONDS = 10
MASK_SECONDS = 1
"""Both are CPU time, so that other load on the machine does not count against a grammar."""
CACHED_GRAMMARS = 256
IDLE_WORKERS = 32
IDLE_BYTES = 256 * 2**20
QUICK_SECONDS = 0.25
"""Of CPU time. It is enough to compile all but the largest schemas."""
MAX_WORKER_LOSSES = 5  # in a row

_NICENESS = {PriorityClass.INTERACTIVE: 0, PriorityClass.NORMAL: 5, PriorityClass.BULK: 19}
"""Niceness makes a worker give way to better work on its cores, of whichever model."""
_QUICK_NICENESS = 5
"""The highest niceness for a quick compile, or steps of its own class would starve it."""
_CHECK_SECONDS = 0.02
_BOOT = f"""import signal, sys
for number in signal.SIGINT, signal.SIGTERM: signal.signal(number, signal.SIG_IGN)
sys.path = [{str(Path(__file__).parents[3])!r}, *sys.path, *sys.argv[3:]]
from {__package__}.worker import main; main()"""
"""It ignores the signals that stop a server, since replies must go on while the server drains."""
_NO_THREADS = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
"""The launcher forks, and a fork would lose these libraries' threads."""


@dataclass(frozen=True)
class CompileAttempt:
    """How a server wants a request's grammar compiled."""

    is_quick: bool
    """Whether a compile that passes `QUICK_SECONDS` raises `SlowCompile`."""
    abandoned: Event = field(default_factory=Event)
    """Set when the request's caller has gone."""


current_attempt = ContextVar[CompileAttempt | None]("attempt", default=None)


class SlowCompile(Exception):
    """The grammar should be compiled again, on a thread where it delays no quick grammar."""


class WorkerKey(NamedTuple):
    """Replies share a worker only if they share all of this."""

    digest: bytes
    priority_class: PriorityClass
    tenant: str


@dataclass(frozen=True)
class GrammarMatcher:
    """A grammar that is known to compile."""

    grammars: "GrammarPool"
    source: str
    digest: bytes
    field: str
    """The request's field that an error names."""
    allowed: bytes
    """The mask for a reply's first token."""
    seconds: float
    """How long it took to compile."""

    def key(self, urgency: Urgency) -> WorkerKey:
        return WorkerKey(self.digest, urgency.priority_class, urgency.tenant)

    def relaunch(self, key: WorkerKey) -> "GrammarWorker":
        """The grammar has compiled within the limit once. The margin keeps it from failing."""
        is_quick = self.seconds < QUICK_SECONDS
        return self.grammars.launch(self.source, key, 2 * COMPILE_SECONDS, is_quick=is_quick)


class GrammarPool:
    """A model's compiled grammars and idle workers. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self.vocabulary = cache(partial(pickle.dumps, (tokenizer, list(eos_token_ids))))
        """For the launcher. The first call holds the GIL for about 0.3 µs a token."""
        self._lock = Lock()
        self._compiled = OrderedDict[bytes, tuple[bytes, float]]()  # the first mask, and seconds
        self._idle = OrderedDict[WorkerKey, GrammarWorker]()
        self._launcher = GrammarLauncher(self.vocabulary)

    def matcher(
        self, chat: ChatPrompt | None, structured: StructuredOutputsParams | None, urgency: Urgency
    ) -> GrammarMatcher | None:
        """For a reply with a structured output or tools. Compiling blocks, without the GIL."""
        if not (structured or (chat and chat.tool_options)):
            return None
        source, field = source_of(chat, structured), "structured_outputs" if structured else "tools"
        digest = blake2b(source.encode()).digest()
        with self._lock:
            found = self._compiled.get(digest)
        key = WorkerKey(digest, urgency.priority_class, urgency.tenant)
        found = found or self._compile(source, key, field, urgency)
        with self._lock:
            self._compiled[digest] = found
            self._compiled.move_to_end(digest)
            if len(self._compiled) > CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        return GrammarMatcher(self, source, digest, field, *found)

    def take(self, key: WorkerKey) -> "GrammarWorker | None":
        """An idle worker that has compiled the grammar."""
        with self._lock:
            return self._idle.pop(key, None)

    def release(self, key: WorkerKey, worker: "GrammarWorker") -> None:
        with self._lock:
            if twin := self._idle.pop(key, None):
                twin.close()
            self._idle[key] = worker
            idle = self._idle.values()
            while len(idle) > IDLE_WORKERS or sum(each.memory for each in idle) > IDLE_BYTES:
                self._idle.popitem(last=False)[1].close()

    def launch(
        self, source: str, key: WorkerKey, seconds: float, *, is_quick: bool
    ) -> "GrammarWorker":
        """A worker that compiles on its first request. Raises `EngineError` if none can start."""
        niceness = _NICENESS[key.priority_class]
        at_first = min(niceness, _QUICK_NICENESS) if is_quick else niceness
        compile = CompileRequest(source, seconds, MASK_SECONDS, at_first, niceness)
        try:
            with self._lock:
                return GrammarWorker(self._launcher.launch(), compile)
        except OSError as error:
            raise EngineError(f"cannot start a process for the grammar: {error}") from None

    def _compile(
        self, source: str, key: WorkerKey, field: str, urgency: Urgency
    ) -> tuple[bytes, float]:
        attempt = current_attempt.get()
        is_quick = bool(attempt and attempt.is_quick)
        seconds = QUICK_SECONDS if is_quick else COMPILE_SECONDS
        for _ in range(MAX_WORKER_LOSSES):
            worker = self.launch(source, key, seconds, is_quick=is_quick or not attempt)
            try:
                worker.ask({}, 0)
                while not (answer := worker.answer()):
                    if attempt and attempt.abandoned.is_set():
                        raise TaskCancelledError("nobody waits for the grammar any more")
                    if has_expired(urgency):
                        raise DeadlineExceeded("the deadline passed before the grammar compiled")
                    wait([worker], _CHECK_SECONDS)
            except WorkerLost:
                continue
            except GrammarRefused as refusal:
                if is_quick and isinstance(refusal, OutOfTime):
                    raise SlowCompile from None
                raise cannot_follow(field, refusal) from None
            finally:
                if not worker.has_compiled:
                    worker.close()
            self.release(key, worker)
            return answer.masks[START].allowed, answer.seconds
        raise workers_lost()


def cannot_follow(field: str, problem: object) -> InvalidRequest:
    return InvalidRequest(f"{field} cannot be followed: {problem}", field)


def workers_lost() -> EngineError:
    return EngineError(
        f"the grammar's process was killed or failed to start {MAX_WORKER_LOSSES} times"
    )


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

    def ask(
        self,
        tokens: Tokens,
        seconds: float,
        guesses: Mapping[int, Guess] | None = None,
        draft_seconds: float = 0,
    ) -> None:
        compile = None if self.has_compiled else self._compile
        request = MaskRequest(tokens, guesses or {}, self.ended, seconds, draft_seconds, compile)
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
