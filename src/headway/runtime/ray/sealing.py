"""Ray passes bytes several times faster than it serialises anything else."""

import io
import pickle
from typing import Any

from headway.runtime.ray.store import Bundle


class _NeedsRay(Exception):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Bundle and (obj.serialized_refs or obj.is_large):
            raise _NeedsRay
        return NotImplemented


def seal(message: tuple[Any, ...]) -> bytes | tuple[Any, ...]:
    """As it is, if it has references for Ray to count or arrays for Ray to share."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    except _NeedsRay:
        return message
    return file.getvalue()


def unseal(sealed: bytes | tuple[Any, ...]) -> Any:
    return pickle.loads(sealed) if isinstance(sealed, bytes) else sealed
