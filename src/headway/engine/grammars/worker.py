"""Inside a worker: one grammar, and the places of the replies that follow it."""

import ctypes
import os
import pickle
import resource
import signal
import socket
import sys
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

from llguidance import LLMatcher

from headway.engine.grammars.compiler import Compiler, place_of
from headway.engine.grammars.messages import (
    HEADER,
    STACK_BYTES,
    START,
    WORKER_BYTES,
    Answer,
    Compile,
    Place,
    Question,
    frame,
)
from headway.engine.grammars.source import definition_of
from headway.exceptions import InvalidRequest

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def serve(connection: socket.socket, compiler: Compiler, address_space: int) -> None:
    """Returns when the connection closes. `address_space` is the bytes that it has inherited."""
    _confine(address_space)
    replies, inherited, reader = _Replies(compiler), _peak_memory(), connection.makefile("rb")
    while header := reader.read(HEADER.size):
        question = pickle.loads(reader.read(*HEADER.unpack(header)))
        began = time.process_time()
        try:
            places = replies.answer(question)
            message: object = Answer(
                places, time.process_time() - began, _peak_memory() - inherited
            )
        except InvalidRequest as error:
            message = error
        except MemoryError:
            os.abort()  # as llguidance does when it runs out
        except BaseException as error:  # a panic in llguidance is no `Exception`
            message = Answer({START: Place(problem=f"{error!r:.400}")}, 0, 0)
        _allow(0)
        connection.sendall(frame(message))


class _Replies:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._start: LLMatcher
        self._mask_seconds: float
        self._matchers = defaultdict[int, LLMatcher](lambda: self._start.deep_copy())
        self._unread: dict[int, deque[int]] = {}  # for the replies that are owed a place, in turn

    def answer(self, question: Question) -> dict[int, Place]:
        places: dict[int, Place] = {}
        for key in question.ended:
            self._matchers.pop(key, None)
            self._unread.pop(key, None)
        for key, tokens in question.tokens.items():
            self._unread.setdefault(key, deque()).extend(tokens)
        if question.compile:  # answered alone, so that an overrun is put down to the right limit
            return {START: self._compile(question.compile)}
        stop_at = time.process_time() + question.seconds
        while self._unread:
            key = next(iter(self._unread))
            _allow(self._mask_seconds)
            matcher, unread = self._matchers[key], self._unread.pop(key)
            matcher.consume_token(unread.popleft())
            if unread:  # a reply that resumes with many tokens takes turns with the others
                self._unread[key] = unread
            else:
                places[key] = place_of(matcher)
            if time.process_time() > stop_at:
                break
        return places

    def _compile(self, order: Compile) -> Place:
        self._mask_seconds = order.mask_seconds
        os.nice(order.niceness)
        _allow(order.seconds)
        self._start = self._compiler.compile(definition_of(order.source, self._compiler.fault))
        place = place_of(self._start)
        os.nice(order.later_niceness - order.niceness)
        return place


def _allow(seconds: float) -> None:
    """SIGPROF ends the process after this much more CPU time, even in native code. 0 is never."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _confine(address_space: int) -> None:
    with suppress(AttributeError, OSError):  # only Linux has these
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        Path("/proc/self/oom_score_adj").write_text("1000")  # the kernel's first choice to kill
    for kind, most in (
        (resource.RLIMIT_AS, address_space + WORKER_BYTES),
        (resource.RLIMIT_STACK, STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # the hard limit is lower, or the system refuses
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # an overrun is the client's error to read


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
