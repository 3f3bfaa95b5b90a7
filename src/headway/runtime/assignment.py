"""What work has been given besides its code, and which of that its children inherit."""

import pickle
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from headway.runtime.placement import PlacementGroupHandle

THREADS_VARIABLE = "OMP_NUM_THREADS"
"""OpenMP, OpenBLAS, MKL and torch size their thread pools by it, when they are loaded."""

Variables = tuple[tuple[str, str], ...]


class Assignment(NamedTuple):
    """The part of a task's or an actor's options that its worker and its listing need."""

    resources: Mapping[str, float] = {}
    threads: int | None = 1
    """The value of `THREADS_VARIABLE`, unless the user has set it. None sets no limit."""
    variables: Variables = ()
    """The `env_vars` of its `runtime_env`, inherited ones included."""
    group: PlacementGroupHandle | None = None
    captures_children: bool = False
    selector: Mapping[str, str] = {}
    """What its node's labels must match."""
    is_listed: bool = True

    def pack(self) -> bytes:
        """Every task carries these bytes, which are made and read once for each set of options."""
        return pickle.dumps(tuple(self))


@lru_cache(maxsize=256)
def unpack_assignment(packed: bytes) -> Assignment:
    return Assignment(*pickle.loads(packed)) if packed else Assignment()


def merge_runtime_envs(base: Mapping[str, Any], extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """A key of `extra` replaces that of `base`, except that `env_vars` are merged."""
    variables = {**variables_of(base), **variables_of(extra)}
    return {**base, **(extra or {})} | ({"env_vars": variables} if variables else {})


def variables_of(runtime_env: Mapping[str, Any] | None) -> Mapping[str, str]:
    return (runtime_env or {}).get("env_vars") or {}
