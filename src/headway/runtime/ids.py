"""Ray's classes of ids. Each is its own hexadecimal text, so it equals what `hex()` returns."""

import os
from typing import ClassVar, Self


class _HexID(str):
    __slots__ = ()
    _DIGITS: ClassVar[int] = 24

    @classmethod
    def of(cls, number: int) -> Self:
        return cls(f"{number:0{cls._DIGITS}x}")

    @classmethod
    def from_hex(cls, text: str) -> Self:
        return cls(bytes.fromhex(text).hex())

    @classmethod
    def from_random(cls) -> Self:
        return cls(os.urandom(cls._DIGITS // 2).hex())

    @classmethod
    def nil(cls) -> Self:
        return cls("f" * cls._DIGITS)

    @property
    def number(self) -> int:
        return int(self, 16)

    def is_nil(self) -> bool:
        return self == self.nil()

    def hex(self) -> str:
        return str(self)

    def binary(self) -> bytes:
        return bytes.fromhex(self)


class TaskID(_HexID):
    """The id of the task's first result."""

    __slots__ = ()


class ActorID(_HexID):
    """The id of the ref in the actor's handles."""

    __slots__ = ()
    _DIGITS = 32


class PlacementGroupID(_HexID):
    """Its `number` is the group's key in `TaskScheduler`."""

    __slots__ = ()


class NodeID(_HexID):
    __slots__ = ()
    _DIGITS = 56


class JobID(_HexID):
    """Names a program."""

    __slots__ = ()
    _DIGITS = 12


class WorkerID(_HexID):
    __slots__ = ()
    _DIGITS = 12
