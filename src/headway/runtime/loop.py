"""One process's event loop, which whichever thread is waiting runs itself."""

import logging
import os
import select
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType, WeakSet, finalize, ref

from headway.runtime.interrupts import Uninterrupted
from headway.scheduling.queue import FairQueue

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

READ, WRITE = select.POLLIN, select.POLLOUT
CORK_SECONDS = 0.002
"""How long an asyncio loop may gather its writes after a burst of messages."""
_MOST_EVENTS = 32
LONGEST_SLEEP = 86_400.0  # the system calls overflow not far past this


class Timer:
    __slots__ = ("callback", "when")

    def __init__(self, when: float, callback: Callable[[], object]) -> None:
        self.when = when
        self.callback: Callable[[], object] | None = callback


class Waker:
    """Wakes a thread that is asleep in a poller. Safe in a finaliser."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)

    def wake(self) -> None:
        with suppress(OSError):  # a wake-up is pending already, or it is closed
            self._writer.send(b"!")

    def drain(self, events: int = 0) -> None:
        with suppress(OSError):
            self.reader.recv(4096)

    def close(self) -> None:
        self.reader.close()
        self._writer.close()


class Loop:
    """A process's event loop, and the lock on all of its runtime state: write `with loop:`.

    Handlers and timers run under the lock. Writes go out when the lock is released.

    A thread in `wait` becomes the *leader* and reads the sockets itself, which saves a thread
    switch on every reply. Other waiting threads are *followers*. With no leader, an attached
    asyncio loop or the *standby* thread reads them. The standby thread sleeps on the poller's own
    descriptor, so handing over to it is one system call and wakes nobody.
    """

    def __init__(self) -> None:
        self.closed = False
        self.waker = Waker()
        """Wake it to have `soon`'s calls run, without taking the lock."""
        self.dropped = deque[Any]()
        """Finalisers cannot take the lock, so they leave things here for `when_dropped`."""
        self.when_dropped: Callable[[list[Any]], None] = lambda things: None
        self.when_broken: Callable[[Exception], None] = lambda error: None
        """Called under the lock after a handler has raised, which is a bug."""
        self.writes: list[Callable[[], None]] = []
        """What must be written before the lock is released, unless the loop is corked."""
        self.standby_seconds = 0.01
        """How long an asyncio loop that is busy elsewhere may leave the sockets unread."""
        self.traffic = 0
        """Counts the messages that have come and gone."""
        self._corker: int | None = None  # the thread whose writes are being gathered
        self._asyncio_loops = WeakSet["AbstractEventLoop"]()
        self._asyncio_reads = False  # so the standby thread polls only now and then
        self._asyncio_is_active = False  # since the standby thread last polled
        self._lock = threading.RLock()
        self._depth = 0  # of `with`, in the thread that holds the lock
        self._uninterrupted: Uninterrupted | None = Uninterrupted()
        self._calls = deque[tuple[Callable[..., object], tuple[Any, ...]]]()
        self.post = self._calls.append
        """`soon`, for a callback and a tuple of its arguments, without the cost of a frame."""
        self._timers = FairQueue[Timer]()
        self._changed = False  # a handler has run since waiters last looked
        self._leader: int | None = None  # the thread that is reading the sockets in `wait`
        self._followers: list[threading.Lock] = []  # each is released to wake its thread

        self._watched: dict[int, tuple[socket.socket, Callable[[int], None]]] = {}
        self._sockets = _new_poller()
        self.descriptor = self._sockets.fileno()
        """Readable when `poll` has something to do."""
        self.watch(self.waker.reader, self.waker.drain)
        self._standby = _new_poller()
        self._standby_waker = Waker()
        self._standby_until = inf
        self._standby.register(self._standby_waker.reader.fileno(), READ)
        self._standby.register(self.descriptor, READ)
        self._thread = threading.Thread(target=self._stand_by, name="headway-io", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        if self._uninterrupted:
            self._uninterrupted.__enter__()
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            if self._depth == 1:
                if self._calls or self.dropped or self.writes:
                    self._run_calls()
                if self._changed:
                    self._wake_waiters()
        finally:
            self._depth -= 1
            self._lock.release()
            if self._uninterrupted:
                self._uninterrupted.__exit__()

    def stop_deferring_interrupts(self) -> None:
        """Makes the lock cheaper, for a process that gets no Ctrl-C. Call it without the lock."""
        self._uninterrupted = None

    def soon(self, callback: Callable[..., object], *args: Any) -> None:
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
            self._standby_waker.wake()
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer and timer.callback:
            timer.callback = None
            self._timers.remove(timer)

    def watch(self, sock: socket.socket, callback: Callable[[int], None]) -> None:
        """`callback` gets the events, and may be called when there is nothing to read."""
        self._watched[sock.fileno()] = sock, callback
        self._sockets.register(sock.fileno(), READ)

    def watch_writes(self, sock: socket.socket, wanted: bool) -> None:
        self._sockets.modify(sock.fileno(), READ | WRITE * wanted)

    def pause(self, listener: socket.socket, until: float) -> None:
        """Stops watching a listener for a while, since it stays readable if it cannot accept."""
        self._sockets.modify(listener.fileno(), 0)
        self.at(until, lambda: self._sockets.modify(listener.fileno(), READ))

    def forget(self, sock: socket.socket) -> None:
        del self._watched[sock.fileno()]
        self._sockets.unregister(sock.fileno())
        sock.close()

    def poll(self) -> None:
        """Handles whatever has arrived. Call it with the lock held."""
        if not self.closed:
            self._handle(self._sockets.poll(0, _MOST_EVENTS))

    def attach_asyncio(self, events: "AbstractEventLoop") -> None:
        """Lets the running asyncio loop read the sockets, for as long as it keeps calling this."""
        self._asyncio_is_active = True
        if events not in self._asyncio_loops and not self.closed:
            try:
                descriptor = os.dup(self.descriptor)  # which stays valid while it is watched
            except OSError:  # no descriptor is free, so the standby thread goes on reading
                self._asyncio_is_active = False
                return
            self._asyncio_loops.add(events)
            finalize(events, os.close, descriptor).atexit = False
            events.add_reader(descriptor, self._read_from_asyncio, ref(events))
        if not self._asyncio_reads:
            with self:
                if not self.closed:
                    self._asyncio_reads = True
                    self._standby.modify(self.descriptor, 0)
                    self._standby_waker.wake()

    def uncork(self) -> None:
        """Writes what has been gathered, because something slow may come next."""
        if self._corker:
            with self:
                self._corker = None

    def wait(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Blocks until `ready()`, which runs under the lock. False means a timeout or closing."""
        deadline = None if timeout is None else time.monotonic() + timeout
        me, looked, left = threading.get_ident(), False, LONGEST_SLEEP
        self._corker = None
        events: list[tuple[int, int]] = []
        try:
            while True:
                with self:
                    if events or self._calls:
                        self._handle(events)
                    done = bool(ready())
                    if deadline is not None:
                        left = max(0, min(deadline - time.monotonic(), LONGEST_SLEEP))
                    if done or self.closed or (looked and not left):
                        self._step_down(me)
                        return done
                    if self._changed:
                        self._wake_waiters()
                    follower = self._lead_or_follow(me)
                looked = True
                if follower:
                    events = []
                    follower.acquire(timeout=left)
                else:
                    events = self._sockets.poll(left, _MOST_EVENTS)
        finally:
            if self._leader == me:
                with self:
                    self._step_down(me)

    def close(self) -> None:
        """Closes every socket, and makes every `wait` return."""
        with self:
            self.closed = self._changed = True
            self._standby_waker.wake()
        self._thread.join()
        while self._leader not in (None, threading.get_ident()):
            os.sched_yield()
        self.abandon()

    def abandon(self) -> None:
        """Closes this process's descriptors and nothing more, so it is safe after a fork."""
        self.closed = True
        self._lock, self._depth, self._leader = threading.RLock(), 0, None
        for sock, _ in list(self._watched.values()):
            sock.close()
        for each in (self._sockets, self._standby, self.waker, self._standby_waker):
            each.close()

    def _lead_or_follow(self, me: int) -> "threading.Lock | None":
        if self._leader is None:
            self._leader = me
            self._standby.modify(self.descriptor, 0)
        if self._leader == me:
            return None
        follower = threading.Lock()
        follower.acquire()
        self._followers.append(follower)
        return follower

    def _step_down(self, me: int) -> None:
        if self._leader == me:
            self._leader = None
            if not self._asyncio_reads:
                self._standby.modify(self.descriptor, READ)

    def _wake_waiters(self) -> None:
        self._changed = False
        while self._followers:
            self._followers.pop().release()
        if self._leader not in (None, threading.get_ident()):
            self.waker.wake()

    def _read_from_asyncio(self, weak_loop: "ReferenceType[AbstractEventLoop]") -> None:
        with self:
            if self._leader is not None:  # polling could consume the event that wakes the leader
                return
            before = self.traffic
            self.poll()
            # The replies to a burst go out together. The standby thread bounds the delay.
            is_burst = self.traffic > before + 1
            if is_burst and self._asyncio_reads and not self._corker and (events := weak_loop()):
                self._corker = threading.get_ident()
                events.call_soon(self._watch_cork, events, time.monotonic() + CORK_SECONDS, 0, 0)

    def _watch_cork(self, events: "AbstractEventLoop", until: float, seen: int, quiet: int) -> None:
        quiet = quiet + 1 if self.traffic == seen else 0
        if quiet > 1 or time.monotonic() > until:
            self.uncork()
        elif self._corker:
            events.call_soon(self._watch_cork, events, until, self.traffic, quiet)

    def _handle(self, events: list[tuple[int, int]]) -> None:
        try:
            for descriptor, mask in events:
                if (watched := self._watched.get(descriptor)) and not self.closed:
                    watched[1](mask)
        except Exception as error:
            self._fail(error)
        if self._calls:
            self._run_calls()

    def _run_calls(self) -> None:
        calls, dropped = self._calls, self.dropped
        while (calls or dropped) and not self.closed:
            try:
                if dropped:
                    self.when_dropped([dropped.popleft() for _ in range(len(dropped))])
                while calls:
                    callback, args = calls.popleft()
                    callback(*args)
            except Exception as error:
                self._fail(error)
        if self.writes and self._corker != threading.get_ident() and not self.closed:
            while self.writes:
                self.writes.pop(0)()

    def _fail(self, error: Exception) -> None:
        logging.getLogger("headway.runtime.loop").error("The runtime failed", exc_info=error)
        self.when_broken(error)

    def _stand_by(self) -> None:
        while not self.closed:
            with self:
                if self._leader is None:
                    self.poll()
                while (timer := self._timers.peek()) and timer.when <= time.monotonic():
                    callback = timer.callback
                    self.cancel(timer)
                    if callback:
                        self.soon(callback)
                        self._run_calls()
                self._corker = None
                if self._asyncio_reads and not self._asyncio_is_active:
                    self._asyncio_reads = False
                    if self._leader is None:
                        self._standby.modify(self.descriptor, READ)
                self._asyncio_is_active = False
                until = timer.when if timer else inf
                if self._asyncio_reads:
                    until = min(until, time.monotonic() + self.standby_seconds)
                self._standby_until = until
            seconds = max(0, min(until - time.monotonic(), LONGEST_SLEEP))
            if any(ready != self.descriptor for ready, _ in self._standby.poll(seconds, 2)):
                self._standby_waker.drain()


class _SelectorPoller:
    """epoll's interface, where there is no epoll. `selectors` adds a tenth to a round trip."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno, self.close = self._selector.fileno, self._selector.close

    def register(self, descriptor: int, events: int) -> None:
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if events & WRITE else 0)
        self._selector.register(descriptor, wanted)

    def unregister(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def modify(self, descriptor: int, events: int) -> None:
        if descriptor in self._selector.get_map():
            self.unregister(descriptor)
        if events:
            self.register(descriptor, events)

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, READ | (WRITE if events & selectors.EVENT_WRITE else 0))
            for key, events in self._selector.select(timeout)
        ]


def _new_poller() -> "select.epoll | _SelectorPoller":
    return select.epoll() if hasattr(select, "epoll") else _SelectorPoller()
