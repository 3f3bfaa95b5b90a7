"""Compiles grammars for callers, and keeps their workers until the engine wants them."""

import pickle
from collections import OrderedDict
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from hashlib import blake2b
from threading import Event, Lock
from typing import NamedTuple

from headway.checkpoints import Tokenizer
from headway.engine.chat.prompt import ChatPrompt
from headway.engine.grammars.launcher import (
    GrammarLauncher,
    GrammarRefused,
    GrammarWorker,
    OutOfTime,
    WorkerLost,
    wait,
)
from headway.engine.grammars.messages import START, CompileRequest, source_of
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
MAX_WORKER_LOSSES = 5
"""How many workers may be lost in a row before a request fails."""

_NICENESS = {PriorityClass.INTERACTIVE: 0, PriorityClass.NORMAL: 5, PriorityClass.BULK: 19}
"""Niceness makes a worker give way to better work on its cores, of whichever model."""
_QUICK_NICENESS = 5
"""The highest niceness for a quick compile, or steps of its own class would starve it."""
_CHECK_SECONDS = 0.02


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

    def take(self, key: WorkerKey) -> GrammarWorker | None:
        """An idle worker that has compiled the grammar."""
        with self._lock:
            return self._idle.pop(key, None)

    def release(self, key: WorkerKey, worker: GrammarWorker) -> None:
        with self._lock:
            if twin := self._idle.pop(key, None):
                twin.close()
            self._idle[key] = worker
            idle = self._idle.values()
            while len(idle) > IDLE_WORKERS or sum(each.memory for each in idle) > IDLE_BYTES:
                self._idle.popitem(last=False)[1].close()

    def launch(
        self, source: str, key: WorkerKey, seconds: float, *, is_quick: bool
    ) -> GrammarWorker:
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
