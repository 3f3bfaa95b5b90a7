"""Where the embedded backend keeps large values."""

import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

from headway.exceptions import ObjectStoreFullError, RaySystemError
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import Ref, restore
from headway.runtime.rpc import serialization
from headway.runtime.rpc.protocols import EmbeddedCoordinatorMessages
from headway.runtime.rpc.serialization import Parts, Value
from headway.runtime.session import current_backend

LARGEST_MESSAGE = 16 << 20
"""The most bytes of a value that goes through a socket because it cannot be stored."""


class SharedMemoryStore:
    """Implements `ObjectStore`, with a file in the runtime's folder for each large value."""

    def __init__(self, address: str, peer_id: int) -> None:
        self._address = address
        self._paths = map(f"{Path(address).parent}/{peer_id:x}-".__add__, map(str, count()))

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        ids = tuple(ref.id for ref in refs)
        if is_message:  # its sender is an event loop, which must not sleep
            try:
                return serialization.wrap(parts, ids, next(self._paths))
            except (ObjectStoreFullError, RaySystemError):
                if sum(len(view) for view, _ in parts) > LARGEST_MESSAGE:
                    raise
                return serialization.wrap(parts, ids, None)
        for seconds in (0.01, 0.1, 0.4):  # refs that were just dropped may be about to make room
            with suppress(ObjectStoreFullError):
                return serialization.wrap(parts, ids, next(self._paths))
            with current_backend().loop:
                pass  # releasing the lock sends the coordinator those refs
            time.sleep(seconds)
        return serialization.wrap(parts, ids, next(self._paths))

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]:
        client = cast(CoreClient, current_backend())
        with client.loop:
            client.objects.share(ref)
            cast(EmbeddedCoordinatorMessages, client.coordinator).pin_objects([ref.id])
        return _restore_out_of_band, (ref.id, self._address)


def _restore_out_of_band(id: int, address: str) -> Ref:
    current_backend(address)  # a process that has no runtime joins the ref's
    return restore(id)
