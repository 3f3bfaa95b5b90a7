"""One process's event loop, which whichever thread is waiting runs itself."""

import os
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from headway.interrupts import Uninterrupted
from headway.scheduling.queue import FairQueue

LONGEST_SLEEP = 86_400.0  # the system calls overflow not far past this


class Timer:
    __slots__ = ("callback", "when")

    def __init__(self, when: float, callback: Callable[[], object]) -> None:
        self.when = when
        self.callback: Callable[[], object] | None = callback


class Bell:
    """Wakes a thread that is asleep in a selector. Safe in a finaliser."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)

    def ring(self) -> None:
        with suppress(OSError):  # it is ringing already, or closed
            self._writer.send(b"!")

    def silence(self, events: int = 0) -> None:
        with suppress(OSError):
            self.reader.recv(4096)

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


class Loop:
    """All of a process's runtime state is guarded by `with loop:`. Handlers run inside it.

    A thread in `wait` reads the sockets itself, which saves a thread switch on every reply. When
    none does, a background thread takes over. It sleeps on the first selector's own descriptor,
    so handing over is one system call and wakes nobody.
    """

    def __init__(self) -> None:
        self.closed = False
        self.bell = Bell()
        """Ring it to have `soon`'s calls run, without holding the lock."""
        self._lock = threading.RLock()
        self._guards: list[Uninterrupted] = []  # one for each level of `with`
        self._calls = deque[tuple[Callable[..., None], tuple[Any, ...]]]()
        self._timers = FairQueue[Timer]()
        self._changed = False  # a handler has run since waiters last looked
        self._leader: int | None = None  # the thread that is reading the sockets in `wait`
        self._followers: list[threading.Lock] = []  # each held until there is news

        self._sockets = selectors.DefaultSelector()
        self._sockets.register(self.bell.reader, selectors.EVENT_READ, self.bell.silence)
        self._standby = selectors.DefaultSelector()
        self._standby_bell = Bell()
        self._standby_until = inf
        self._standby.register(self._standby_bell.reader, selectors.EVENT_READ)
        self._standby.register(self._sockets.fileno(), selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._stand_by, name="headway-io", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        guard = Uninterrupted()
        guard.__enter__()
        self._lock.acquire()
        self._guards.append(guard)

    def __exit__(self, *_: object) -> None:
        try:
            if len(self._guards) == 1:
                self._run_calls()
                if self._changed:
                    self._tell_waiters()
        finally:
            guard = self._guards.pop()
            self._lock.release()
            guard.__exit__()

    def soon(self, callback: Callable[..., None], *args: Any) -> None:
        """Runs `callback` before the lock is next released. The lock need not be held."""
        self._calls.append((callback, args))

    def notify(self) -> None:
        """Has every waiting thread check its condition again."""
        self._changed = True

    def at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(when, callback)
        self._timers.push(timer, when)
        if when < self._standby_until:
            self._standby_until = when
            self._standby_bell.ring()
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer and timer.callback:
            timer.callback = None
            self._timers.remove(timer)

    def watch(self, sock: socket.socket, callback: Callable[[int], None]) -> None:
        self._sockets.register(sock, selectors.EVENT_READ, callback)

    def watch_writes(self, sock: socket.socket, wanted: bool) -> None:
        events = selectors.EVENT_READ | selectors.EVENT_WRITE * wanted
        self._sockets.modify(sock, events, self._sockets.get_key(sock).data)

    def forget(self, sock: socket.socket) -> None:
        self._sockets.unregister(sock)
        sock.close()

    def poll(self) -> None:
        """Handles whatever has arrived. Call it with the lock held."""
        if not self.closed:
            self._handle(self._sockets.select(0))

    def wait(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Blocks until `ready()`, which runs under the lock. False means a timeout or closing."""
        deadline = inf if timeout is None else time.monotonic() + timeout
        me, looked = threading.get_ident(), False
        events: list[tuple[selectors.SelectorKey, int]] = []
        try:
            while True:
                with self:
                    self._handle(events)
                    done = bool(ready())
                    left = min(deadline - time.monotonic(), LONGEST_SLEEP)
                    if done or self.closed or (left <= 0 and looked):
                        self._step_down(me)
                        return done
                    if self._changed:
                        self._tell_waiters()
                    follower = self._lead_or_follow(me)
                looked, events = True, []
                if follower:
                    follower.acquire(timeout=max(left, 0))
                else:
                    events = self._sockets.select(left)
        finally:
            if self._leader == me:
                with self:
                    self._step_down(me)

    def close(self) -> None:
        """Closes every socket, and makes every `wait` return."""
        with self:
            self.closed = self._changed = True
            self._standby_bell.ring()
        self._thread.join()
        while self._leader not in (None, threading.get_ident()):
            os.sched_yield()
        self.abandon()

    def abandon(self) -> None:
        """Closes this process's descriptors and nothing more, so it is safe after a fork."""
        self.closed = True
        self._lock, self._guards, self._leader = threading.RLock(), [], None
        for key in list((self._sockets.get_map() or {}).values()):
            key.fileobj.close()  # type: ignore[union-attr]
        for each in (self._sockets, self._standby, self.bell, self._standby_bell):
            each.close()

    def _lead_or_follow(self, me: int) -> "threading.Lock | None":
        if self._leader is None:
            self._leader = me
            self._standby.unregister(self._sockets.fileno())
        if self._leader == me:
            return None
        follower = threading.Lock()
        follower.acquire()
        self._followers.append(follower)
        return follower

    def _step_down(self, me: int) -> None:
        if self._leader == me:
            self._leader = None
            self._standby.register(self._sockets.fileno(), selectors.EVENT_READ)

    def _tell_waiters(self) -> None:
        self._changed = False
        while self._followers:
            self._followers.pop().release()
        if self._leader not in (None, threading.get_ident()):
            self.bell.ring()

    def _handle(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        if not self.closed:
            for key, mask in events:
                key.data(mask)
        self._run_calls()

    def _run_calls(self) -> None:
        while self._calls:
            callback, args = self._calls.popleft()
            if not self.closed:
                callback(*args)

    def _stand_by(self) -> None:
        while not self.closed:
            with self:
                if self._leader is None:
                    self.poll()
                while (timer := self._timers.peek()) and timer.when <= time.monotonic():
                    callback = timer.callback
                    self.cancel(timer)
                    if callback:
                        callback()
                until = self._standby_until = timer.when if timer else inf
            ready = self._standby.select(min(until - time.monotonic(), LONGEST_SLEEP))
            if any(key.fileobj is self._standby_bell.reader for key, _ in ready):
                self._standby_bell.silence()
