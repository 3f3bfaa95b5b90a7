"""Where the embedded backend keeps large values."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from headway.exceptions import OutOfDiskError, RaySystemError
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import Ref, restore
from headway.runtime.rpc import serialization
from headway.runtime.rpc.object_files import ObjectFiles, Pieces
from headway.runtime.rpc.protocols import EmbeddedCoordinatorMessages
from headway.runtime.rpc.serialization import Parts, Value
from headway.runtime.session import current_backend

LARGEST_MESSAGE = 16 << 20
"""The most bytes of a value that goes through a socket because shared memory has no room."""


class SharedMemoryStore:
    """Implements `ObjectStore`, with a file for each large value."""

    def __init__(self, address: str, peer_id: int) -> None:
        self._address = address
        self.files = ObjectFiles(Path(address).parent, peer_id)

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        store = self._store_message if is_message else self._store
        return serialization.wrap(parts, tuple(ref.id for ref in refs), store)

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]:
        client = cast(CoreClient, current_backend())
        with client.loop:
            client.objects.share(ref)
            cast(EmbeddedCoordinatorMessages, client.coordinator).pin_objects([ref.id])
        return _restore_out_of_band, (ref.id, self._address)

    def _store(self, pieces: Pieces, size: int) -> str:
        for seconds in (0.01, 0.1, 0.4):  # refs that were just dropped may be about to make room
            with suppress(OutOfDiskError):
                return self._write(pieces, size)
            with current_backend().loop:
                pass  # releasing the lock sends the coordinator those refs
            time.sleep(seconds)
        return self._write(pieces, size)

    def _store_message(self, pieces: Pieces, size: int) -> str | None:
        """A message's sender is an event loop, which must not sleep, and had better not spill."""
        if size > LARGEST_MESSAGE:
            return self._write(pieces, size)
        try:
            return self.files.write_to_memory(pieces, size)
        except RaySystemError:
            return None

    def _write(self, pieces: Pieces, size: int) -> str:
        return self.files.write_to_memory(pieces, size) or self.files.write_to_disk(pieces, size)


def _restore_out_of_band(id: int, address: str) -> Ref:
    current_backend(address)  # a process that has no runtime joins the ref's
    return restore(id)
