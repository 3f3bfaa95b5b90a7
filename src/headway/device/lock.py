"""A priority lock on a device, shared by the processes of one machine.

The lock's state is a memory-mapped file with a slot for each `DeviceLock`, so an uncontended turn
costs no message, and a waiter can lower the holder's pause word. Each slot has a socket, which
wakes its owner and shows that the owner is alive. An owner loses its turn and its place in the
queue when its process dies or is stopped by a signal.
"""

import ctypes
import fcntl
import mmap
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zlib import crc32

import numpy as np
import psutil

from headway.device.timeline import TimelineWriter
from headway.exceptions import HeadwayError
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.turns import HOLD_OFF_SECONDS, StarvationTimer, TurnRequest, next_turn
from headway.urgency import PriorityClass

MAX_SLOTS = 1024
CHECK_SECONDS = 0.05
"""How often a waiter checks that the process ahead of it is alive."""
STOPPED_SECONDS = 0.1
"""After this long behind one process, waiters check whether a signal has stopped it."""
STARVATION_TURN_SECONDS = 0.02
"""How long a turn that was granted against starvation is safe from being paused."""


class _Slot(ctypes.Structure):
    _fields_ = (
        ("pause_word", ctypes.c_int32),
        ("is_waiting", ctypes.c_bool),
        ("pid", ctypes.c_int32),
        ("asked_at", ctypes.c_double),
        ("priority", ctypes.c_double),
        ("since", ctypes.c_double),
        ("starved_at", ctypes.c_double),
    )


class _SharedState(ctypes.Structure):
    _fields_ = (
        ("num_slots", ctypes.c_int32),  # how many slots have ever been used
        # The holder's slot plus one, or 0. It is one word, since a process may be killed between
        # two writes, and the lock would then stay with an earlier holder that never releases it.
        ("held_by", ctypes.c_int32),
        ("safe_until", ctypes.c_double),
        ("last_priority", ctypes.c_double),
        ("ended", ctypes.c_double),
        ("slots", _Slot * MAX_SLOTS),
    )


class DeviceLock:
    """One model's or call's handle on a device's lock. Implements `Turn`."""

    def __init__(
        self,
        folder: Path,
        device: str,
        starvation_seconds: float = SchedulerPolicy.starvation_seconds,
        starvation_share: float = SchedulerPolicy.starvation_share,
        *,
        tag: int = 0,
    ) -> None:
        """`tag` names the holder in the device's timeline."""
        identity, title = _identify(device)
        self._path = str(folder / f"turns-{identity}")
        self.device = f"{socket.gethostname()}:{self._path}"
        """Equal for the locks that take turns with each other."""
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._socket, self._probe = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in "12")
        self._socket.setblocking(False)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._starvation = StarvationTimer(starvation_seconds, starvation_share)
        self._woken = self._is_starvation_turn = self._is_lock_stuck = False
        self._waiting_since = self._withdrawn_at = self._began = 0.0
        with self._locked(blocking=True):
            with Path(self._path).open("ab") as file:  # a full disk may have cut it short
                file.write(bytes(ctypes.sizeof(_SharedState) - file.tell()))
            self._state = _SharedState.from_buffer(mmap.mmap(self._file, 0))
            self._index = self._allocate_slot()
            self._timeline = TimelineWriter(folder, identity, title, tag)
        self._slot = self._state.slots[self._index]
        self._slot.pid = os.getpid()
        self.pause_word = np.frombuffer(self._slot, np.int32, 1)
        self.pause_word[0] = PriorityClass.BULK

    def fileno(self) -> int:
        """Becomes readable when `ask` is worth calling again."""
        return self._socket.fileno()

    def take(self, priority: float) -> bool:
        """Also returns False now and then, so that the engine can check its deadlines."""
        give_up_at = time.monotonic() + 2 * CHECK_SECONDS
        while (seconds := self.ask(priority)) is not None:
            if self._woken or time.monotonic() > give_up_at:
                self._woken = False
                self.withdraw()
                return False
            self._poller.poll(seconds * 1000)
        return True

    def ask(self, priority: float) -> float | None:
        """Queues for the lock. Returns None if it is now held, or else the seconds to wait."""
        state, slot, now = self._state, self._slot, time.monotonic()
        if slot.is_waiting:
            with suppress(BlockingIOError):
                while self._socket.recv(1):
                    pass
        elif now - self._withdrawn_at > CHECK_SECONDS:  # a short gap keeps its place in the queue
            self._waiting_since = now
        with self._locked():
            slot.priority, slot.since, slot.is_waiting = priority, self._waiting_since, True
            slot.asked_at, slot.starved_at = now, self._starvation.starved_at(now)
            if (holder := state.held_by - 1) >= 0 and self._is_running(holder, now):
                return self._pause_holder(state.slots[holder], priority, now)
            grant = next_turn(self._requests(), state.last_priority, state.ended, now)
            if grant.slot != self._index:
                return HOLD_OFF_SECONDS if self._is_running(grant.slot, now) else 0
            if grant.at > now:
                return grant.at - now
            slot.is_waiting, state.held_by = False, self._index + 1
            state.safe_until = now + STARVATION_TURN_SECONDS * grant.is_starvation_turn
        self._is_starvation_turn, self._began, self._withdrawn_at = grant.is_starvation_turn, now, 0
        self._timeline.begin(priority, time.monotonic())  # `now` may be before the last turn's end
        return None

    def withdraw(self) -> None:
        self._withdrawn_at = time.monotonic()
        with self._locked():
            self._slot.is_waiting = False

    def release(self) -> None:
        state, now = self._state, time.monotonic()
        self._starvation.served(now - self._began, now, was_starved=self._is_starvation_turn)
        with self._locked():
            if state.held_by != self._index + 1:
                return  # the turn was taken back while this process was stopped
            self._timeline.end(now)
            state.held_by = 0
            if not self._is_starvation_turn:
                state.last_priority, state.ended = self._slot.priority, now
            requests = self._requests()
        if requests:
            self._notify(next_turn(requests, state.last_priority, state.ended, now).slot)

    def wake(self) -> None:
        self._woken = True
        if self._slot.is_waiting:
            self._notify(self._index)

    def _pause_holder(self, holder: _Slot, priority: float, now: float) -> float:
        """Asks a holder of a worse class to pause. Returns the seconds to wait."""
        state, own_class = self._state, PriorityClass.of(priority)
        if own_class < PriorityClass.of(holder.priority):
            if now < state.safe_until:
                return float(state.safe_until - now)
            holder.pause_word = min(holder.pause_word, own_class)
        return CHECK_SECONDS

    def _requests(self) -> list[TurnRequest]:
        slots = enumerate(self._state.slots[: self._state.num_slots])
        return [TurnRequest(n, s.priority, s.since, s.starved_at) for n, s in slots if s.is_waiting]

    def _allocate_slot(self) -> int:
        state = self._state
        index = next((n for n in range(state.num_slots) if not self._is_alive(n)), state.num_slots)
        if index == MAX_SLOTS:
            raise HeadwayError(f"at most {MAX_SLOTS} models and calls can share a device")
        state.num_slots = max(state.num_slots, index + 1)
        Path(f"{self._path}.{index}").unlink(missing_ok=True)  # a dead owner's socket
        self._socket.bind(f"{self._path}.{index}")
        return int(index)

    def _is_running(self, index: int, now: float) -> bool:
        slot = self._state.slots[index]
        if now - slot.asked_at > STOPPED_SECONDS and _is_stopped(slot.pid):
            self._clear(index)
            return False
        return self._is_alive(index)

    def _is_alive(self, index: int) -> bool:
        try:
            self._probe.connect(f"{self._path}.{index}")
        except OSError:
            self._clear(index)
            return False
        return True

    def _clear(self, index: int) -> None:
        self._state.slots[index].is_waiting = False
        if self._state.held_by == index + 1:
            self._state.held_by = 0

    def _notify(self, index: int) -> None:
        with suppress(OSError):  # it has been woken already, or is dead
            self._socket.sendto(b"!", f"{self._path}.{index}")

    @contextmanager
    def _locked(self, *, blocking: bool = False) -> Iterator[None]:
        if blocking:
            fcntl.flock(self._file, fcntl.LOCK_EX)
        else:
            self._is_lock_stuck = not self._try_lock(0 if self._is_lock_stuck else STOPPED_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _try_lock(self, seconds: float) -> bool:
        """A process may be stopped while it has the file lock, and the others then go on without
        that lock. At worst, two of them run at once for a turn."""
        waited = 0.0
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if waited >= seconds:
                    return False
                time.sleep(pause := waited / 4 + 1e-5)
                waited += pause
            else:
                return True


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _identify(device: str) -> tuple[str, str]:
    """Returns a device's name for files, and its name for people.

    Both are the same for all processes that mean the same device, whichever GPUs each can see.
    """
    kind, _, index = device.partition(":")
    if kind == "cpu":
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        return f"{kind}-{crc32(str(cores).encode()):x}", f"cpu:{_ranges(cores)}".rstrip(":")
    number, visible = int(index or 0), os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = visible[number][-12:] if visible[0] and number < len(visible) else number
    return f"{kind}-{name}", f"{kind}:{name}"


def _ranges(cores: list[int]) -> str:
    """Such as 0-3,8."""
    firsts = [core for core in cores if core - 1 not in cores]
    lasts = [core for core in cores if core + 1 not in cores]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
