"""Inside the child processes: the launcher, and the workers that it forks.

The launcher holds a model's vocabulary. A worker compiles one grammar with llguidance, and computes
the masks of the replies that follow it.
"""

import ctypes
import gc
import json
import os
import pickle
import re
import resource
import select
import signal
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from headway.checkpoints import Tokenizer
from headway.engine.grammars.messages import (
    HEADER,
    START,
    WORKER_BYTES,
    CompileRequest,
    GrammarMask,
    Guess,
    MaskedDraft,
    MaskRequest,
    MaskResponse,
    WorkerMessage,
    definition_of,
    frame,
)
from headway.engine.grammars.sets import SetMatcher, TokenIndex, with_probes
from headway.engine.structured_outputs import GrammarDefinition
from headway.exceptions import InvalidRequest

STACK_BYTES = 8 * 2**20
SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]{1,30}']
"""Sets of tokens that a mask can allow at once, inside a JSON string. Each takes about 70 bytes for
every token of the vocabulary, and llguidance's other two save next to no time."""
LEAST_CHANCE = 0.1
"""A less likely draft is not worth a mask, even if its row would be free."""
OPEN_END_CONFIDENCE = 0.7
"""That a model ends a token where the forced text ends, as in ` "` before a string's value."""
_LIMIT_SIGNALS = {signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS}
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)

Matcher = LLMatcher | SetMatcher


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        view = _TokenView(tokenizer, sorted(t for t in eos_token_ids if t < tokenizer.num_tokens))
        self._vocabulary = LLTokenizer(
            TokenizerWrapper(view), eos_token=view.eos_token_ids, slices=SLICES
        )
        self._index = TokenIndex(view.tokens, set(view.special_token_ids), view.eos_token_ids)
        view.tokens.clear()  # llguidance has copied them, and keeps the view only to call it

    def compile(self, definition: GrammarDefinition) -> Matcher:
        matcher = _matcher(self._vocabulary, definition)
        if not (probed := with_probes(definition)):
            return matcher
        return SetMatcher(matcher, _matcher(self._index.byte_vocabulary, probed), self._index)

    def find_error(self, definition: GrammarDefinition) -> str | None:
        return mask_of(_matcher(self._vocabulary, definition)).problem

    def forced_token(self, matcher: Matcher, allowed: bytes) -> tuple[int | None, float]:
        """The next token of the text that the grammar forces, if any, and the confidence in it."""
        if len(bits := allowed.strip(b"\0")) == 1 and bits[0].bit_count() == 1:
            return 8 * allowed.index(bits) + bits[0].bit_length() - 1, 1
        # A mask leaves the last forced bytes open, since a longer token may go on from them.
        forced = matcher.compute_ff_bytes()
        tokens = self._vocabulary.tokenize_bytes(forced) if forced else []
        if tokens and _allows(allowed, tokens[0]):
            return tokens[0], OPEN_END_CONFIDENCE
        return None, 0


def _allows(allowed: bytes, token: int) -> bool:
    return token >> 3 < len(allowed) and bool(allowed[token >> 3] >> (token & 7) & 1)


def _matcher(vocabulary: LLTokenizer, definition: GrammarDefinition) -> LLMatcher:
    text, limits = json.dumps({"grammars": definition}), LLParserLimits(verbose_errors=False)
    return LLMatcher(vocabulary, text, log_level=0, limits=limits)


def mask_of(matcher: Matcher) -> GrammarMask:
    allowed = b"" if matcher.is_stopped() else matcher.compute_bitmask()
    if not matcher.is_error():
        return GrammarMask(allowed, matcher.is_stopped())
    # llguidance's messages go on to quote the whole grammar.
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose)", matcher.get_error())[0]
    words = cause.partition(". Enable '")[0].split()
    problem = " ".join(word[:60] for word in words)[:400]
    return GrammarMask(problem="no text satisfies it" if problem == "NoExtensionBias" else problem)


class _TokenView:
    """A tokenizer as llguidance asks for one, so that both read each token as the same bytes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*tokenizer.all_token_bytes(), b"<end>"]  # which stands in if there is no EOS
        self.eos_token_ids = eos_token_ids or [tokenizer.num_tokens]
        self.eos_token_id = self.eos_token_ids[0]
        special = {*tokenizer.special_tokens, *self.eos_token_ids, tokenizer.num_tokens}
        self.special_token_ids = sorted(token for token in special if token < len(self.tokens))
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """Ordinary tokens that spell exactly `text`, which the grammar leaves no choice about."""
        data, spelled = text.encode(), b""
        # A tokenizer may put a space before a text, so something else goes first and is dropped.
        tokens = self._tokenizer.encode(f"\x02{text}", add_special_tokens=False)
        start = len(tokens)
        while start and len(spelled) < len(data):
            start -= 1
            spelled = self._tokenizer.token_bytes(tokens[start]) + spelled
        if spelled == data and self._tokenizer.special_tokens.isdisjoint(tokens):
            return tokens[start:]
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


def main() -> NoReturn:
    """The launcher's entry point."""
    control, parent = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    with suppress(EOFError, pickle.UnpicklingError):  # the parent has died already
        compiler = GrammarCompiler(*pickle.load(sys.stdin.buffer))
        # Workers inherit what a first compile sets up.
        compiler.find_error([{"json_schema": {"required": ["a"]}}])
        _ForkServer(control, compiler).run(parent)
    os._exit(0)


class _ForkServer:
    """Keeps a copy of each worker's socket. By that it sees when the worker's user has hung up, and
    tells the user which limit a worker has died of."""

    def __init__(self, control: socket.socket, compiler: GrammarCompiler) -> None:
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
                    if os.WIFSIGNALED(status) and (number := os.WTERMSIG(status)) in _LIMIT_SIGNALS:
                        connection.send(frame(signal.Signals(number)), socket.MSG_DONTWAIT)


def serve(connection: socket.socket, compiler: GrammarCompiler, address_space: int) -> None:
    """Returns when the connection closes. `address_space` is the bytes that it has inherited."""
    _limit_resources(address_space)
    matchers, inherited, reader = _Matchers(compiler), _peak_memory(), connection.makefile("rb")
    while header := reader.read(HEADER.size):
        request = pickle.loads(reader.read(*HEADER.unpack(header)))
        began = time.process_time()
        try:
            masks = matchers.answer(request)
            seconds = time.process_time() - began
            draft_seconds = matchers.add_drafts(masks, request) if request.guesses else 0
            memory = _peak_memory() - inherited
            message: WorkerMessage = MaskResponse(masks, seconds, memory, draft_seconds)
        except InvalidRequest as error:
            message = error
        except MemoryError:
            os.abort()  # as llguidance does when it runs out
        except BaseException as error:  # a panic in llguidance is no `Exception`
            message = MaskResponse({START: GrammarMask(problem=f"{error!r:.400}")}, 0, 0)
        _limit_cpu_time(0)
        connection.sendall(frame(message))


class _Matchers:
    """One grammar, and where each reply stands in it."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._start: Matcher
        self._mask_seconds: float
        self._matchers = defaultdict[int, Matcher](lambda: self._start.deep_copy())
        self._unread: dict[int, deque[int]] = {}  # the tokens of replies owed a mask, in turn

    def answer(self, request: MaskRequest) -> dict[int, GrammarMask]:
        masks: dict[int, GrammarMask] = {}
        for key in request.ended:
            self._matchers.pop(key, None)
            self._unread.pop(key, None)
        for key, tokens in request.tokens.items():
            self._unread.setdefault(key, deque()).extend(tokens)
        if request.compile:  # answered alone, so that the right limit is blamed
            return {START: self._compile(request.compile)}
        stop_at = time.process_time() + request.seconds
        while self._unread:
            key = next(iter(self._unread))
            _limit_cpu_time(self._mask_seconds)
            matcher, unread = self._matchers[key], self._unread.pop(key)
            matcher.consume_token(unread.popleft())
            if unread:  # a reply that resumes with many tokens takes turns with the others
                self._unread[key] = unread
            else:
                masks[key] = mask_of(matcher)
            if time.process_time() > stop_at:
                break
        return masks

    def add_drafts(self, masks: dict[int, GrammarMask], request: MaskRequest) -> float:
        """The replies take turns, a draft at a time. Returns the seconds that they took."""
        began = time.thread_time()  # while a limit is set, the process's clock moves only by ticks
        turns = deque[tuple[Iterator[MaskedDraft], list[MaskedDraft]]]()
        for key, guess in request.guesses.items():
            if (mask := masks.get(key)) and not (mask.is_complete or mask.problem):
                masks[key] = mask._replace(drafts=(found := list[MaskedDraft]()))
                turns.append((self._drafts(self._matchers[key], mask.allowed, guess), found))
        _limit_cpu_time(self._mask_seconds)
        while turns and time.thread_time() < began + request.draft_seconds:
            drafts, found = turn = turns.popleft()
            if draft := next(drafts, None):
                found.append(draft)
                turns.append(turn)
        return time.thread_time() - began

    def _drafts(self, matcher: Matcher, allowed: bytes, guess: Guess) -> Iterator[MaskedDraft]:
        """Follows the guess until the grammar forbids a token of it, or forces a likelier one."""
        matcher, chance, expected = matcher.deep_copy(), 1.0, 1.0
        confidences = (after / before for before, after in pairwise([1, *guess.chances]) if before)
        guessed = deque(zip(guess.tokens, confidences, strict=False))
        for _ in range(guess.bounds.most):
            token, confidence = self._compiler.forced_token(matcher, allowed)
            is_forced = True
            if guessed and guessed[0][1] > confidence and _allows(allowed, guessed[0][0]):
                (token, confidence), is_forced = guessed[0], False
            if guessed and guessed.popleft()[0] != token:
                guessed.clear()
            chance *= confidence
            if token is None or chance < max(LEAST_CHANCE, guess.bounds.least_share * expected):
                return
            expected += chance
            matcher.consume_token(token)
            mask = mask_of(matcher)
            if mask.is_complete or mask.problem:
                return
            yield MaskedDraft(token, confidence, is_forced, allowed := mask.allowed)

    def _compile(self, request: CompileRequest) -> GrammarMask:
        self._mask_seconds = request.mask_seconds
        os.nice(request.niceness)
        _limit_cpu_time(request.seconds)
        definition = definition_of(request.source, self._compiler.find_error)
        self._start = self._compiler.compile(definition)
        mask = mask_of(self._start)
        os.nice(request.later_niceness - request.niceness)
        return mask


def _limit_cpu_time(seconds: float) -> None:
    """SIGPROF ends the process after this much more CPU time, even in native code. 0 is never."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _limit_resources(address_space: int) -> None:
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
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the client's error says why a worker died


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
