"""Turns on a device, among the processes of one machine.

The claims are in a shared file, so an uncontended turn costs no message, and a waiter can lower the
holder's pause word. Each seat has a socket, on which it is woken and by which it is known to live.
A seat loses its turn and its place in the queue when its process dies or is stopped by a signal.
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

from headway.device.timeline import Recorder
from headway.exceptions import HeadwayError
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.turns import HOLD_OFF_SECONDS, StarvationTimer, TurnRequest, next_turn
from headway.urgency import PriorityClass

MAX_SEATS = 1024
CHECK_SECONDS = 0.05
"""How often a waiter checks that the seat in its way is alive."""
STOPPED_SECONDS = 0.1
"""A seat that has been in the way for this long may be in a stopped process, so waiters look."""
RELIEF_SECONDS = 0.02
"""How long a starved seat's turn is safe from being paused."""


class _Row(ctypes.Structure):
    _fields_ = (
        ("pause_word", ctypes.c_int32),
        ("is_waiting", ctypes.c_bool),
        ("pid", ctypes.c_int32),
        ("asked", ctypes.c_double),
        ("priority", ctypes.c_double),
        ("since", ctypes.c_double),
        ("starved_at", ctypes.c_double),
    )


class _Board(ctypes.Structure):
    _fields_ = (
        ("seats", ctypes.c_int32),  # how many rows have been used
        ("is_held", ctypes.c_bool),
        ("holder", ctypes.c_int32),
        ("safe_until", ctypes.c_double),
        ("last_priority", ctypes.c_double),
        ("ended", ctypes.c_double),
        ("rows", _Row * MAX_SEATS),
    )


class DeviceLock:
    """Implements `Turn`."""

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
        """Equal for the seats that take turns with each other."""
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._socket, self._probe = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in "12")
        self._socket.setblocking(False)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._hunger = StarvationTimer(starvation_seconds, starvation_share)
        self._nudged = self._is_starvation_turn = self._is_lock_stuck = False
        self._since = self._left = self._began = 0.0
        with self._locked(patient=True):
            with Path(self._path).open("ab") as file:  # a full folder may have cut it short
                file.write(bytes(ctypes.sizeof(_Board) - file.tell()))
            self._board = _Board.from_buffer(mmap.mmap(self._file, 0))
            self._index = self._sit()
            self._recorder = Recorder(folder, identity, title, tag)
        self._row = self._board.rows[self._index]
        self._row.pid = os.getpid()
        self.pause_word = np.frombuffer(self._row, np.int32, 1)
        self.pause_word[0] = PriorityClass.BULK

    def fileno(self) -> int:
        """Readable when it is worth asking again."""
        return self._socket.fileno()

    def take(self, priority: float) -> bool:
        """Also returns False now and then, so that the engine can see to its deadlines."""
        give_up_at = time.monotonic() + 2 * CHECK_SECONDS
        while (seconds := self.ask(priority)) is not None:
            if self._nudged or time.monotonic() > give_up_at:
                self._nudged = False
                self.withdraw()
                return False
            self._poller.poll(seconds * 1000)
        return True

    def ask(self, priority: float) -> float | None:
        """Returns None if the turn is now this seat's, or else how long to wait at most."""
        board, row, now = self._board, self._row, time.monotonic()
        if row.is_waiting:
            with suppress(BlockingIOError):
                while self._socket.recv(1):
                    pass
        elif now - self._left > CHECK_SECONDS:  # else it keeps its place in the line
            self._since = now
        with self._locked():
            row.priority, row.since, row.is_waiting = priority, self._since, True
            row.asked, row.starved_at = now, self._hunger.starved_at(now)
            if board.is_held and self._runs(board.holder, now):
                return self._hurry_holder(priority, now)
            grant = next_turn(self._claims(), board.last_priority, board.ended, now)
            if grant.seat != self._index:
                return HOLD_OFF_SECONDS if self._runs(grant.seat, now) else 0
            if grant.at > now:
                return grant.at - now
            row.is_waiting, board.is_held, board.holder = False, True, self._index
            board.safe_until = now + RELIEF_SECONDS * grant.is_starvation_step
        self._is_starvation_turn, self._began, self._left = grant.is_starvation_step, now, 0
        self._recorder.begin(priority, time.monotonic())  # `now` may be before the last turn's end
        return None

    def withdraw(self) -> None:
        self._left = time.monotonic()
        with self._locked():
            self._row.is_waiting = False

    def release(self) -> None:
        board, now = self._board, time.monotonic()
        self._hunger.served(now - self._began, now, as_relief=self._is_starvation_turn)
        with self._locked():
            if not (board.is_held and board.holder == self._index):
                return  # the turn was taken back while this process was stopped
            self._recorder.end(now)
            board.is_held = False
            if not self._is_starvation_turn:
                board.last_priority, board.ended = self._row.priority, now
            claims = self._claims()
        if claims:
            self._wake(next_turn(claims, board.last_priority, board.ended, now).seat)

    def wake(self) -> None:
        self._nudged = True
        if self._row.is_waiting:
            self._wake(self._index)

    def _hurry_holder(self, priority: float, now: float) -> float:
        board, own_class = self._board, PriorityClass.of(priority)
        holder = board.rows[board.holder]
        if own_class < PriorityClass.of(holder.priority):
            if now < board.safe_until:
                return float(board.safe_until - now)
            holder.pause_word = min(holder.pause_word, own_class)
        return CHECK_SECONDS

    def _claims(self) -> list[TurnRequest]:
        rows = enumerate(self._board.rows[: self._board.seats])
        return [TurnRequest(n, r.priority, r.since, r.starved_at) for n, r in rows if r.is_waiting]

    def _sit(self) -> int:
        board = self._board
        index = next((n for n in range(board.seats) if not self._lives(n)), board.seats)
        if index == MAX_SEATS:
            raise HeadwayError(f"at most {MAX_SEATS} models and calls can share a device")
        board.seats = max(board.seats, index + 1)
        Path(f"{self._path}.{index}").unlink(missing_ok=True)
        self._socket.bind(f"{self._path}.{index}")
        return int(index)

    def _runs(self, index: int, now: float) -> bool:
        row = self._board.rows[index]
        if now - row.asked > STOPPED_SECONDS and _is_stopped(row.pid):
            self._clear(index)
            return False
        return self._lives(index)

    def _lives(self, index: int) -> bool:
        try:
            self._probe.connect(f"{self._path}.{index}")
        except OSError:
            self._clear(index)
            return False
        return True

    def _clear(self, index: int) -> None:
        self._board.rows[index].is_waiting = False
        if self._board.holder == index:
            self._board.is_held = False

    def _wake(self, index: int) -> None:
        with suppress(OSError):  # it has been woken already, or is dead
            self._socket.sendto(b"!", f"{self._path}.{index}")

    @contextmanager
    def _locked(self, *, patient: bool = False) -> Iterator[None]:
        if patient:
            fcntl.flock(self._file, fcntl.LOCK_EX)
        else:
            self._is_lock_stuck = not self._try_lock(0 if self._is_lock_stuck else STOPPED_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _try_lock(self, seconds: float) -> bool:
        """A process may be stopped while it has the lock, and the others then go on without it.
        At worst, two of them run at once for a turn."""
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
    """Its names for files and for people.

    They are the same for all processes that mean the same device, whichever GPUs each can see.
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
