"""Describes the calling program to its workers, and notices when its code has changed."""

import logging
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from headway.runtime.embedded.messages import Program

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)


class _Imports:
    """Counts imports and reloads, so that a task need not look through every module for them."""

    count = 0

    @classmethod
    def find_spec(cls, *_: object, **__: object) -> None:
        cls.count += 1


class ProgramWatch:
    """A worker keeps the modules that it has imported, so a reload needs new workers."""

    def __init__(self, namespace: str, new_id: Callable[[], int]) -> None:
        self._namespace = namespace
        self._new_id = new_id
        self._path: list[str] | None = None
        self._imports = 0
        self._specs: dict[str, object] = {}  # of the user's own modules; a reload makes new ones
        if _Imports not in sys.meta_path:
            sys.meta_path.insert(0, _Imports)

    def changed(self) -> Program | None:
        """The program as it is now, unless its workers would still run the same code."""
        if self._imports == _Imports.count and self._path == sys.path:
            return None
        self._imports = _Imports.count
        old = self._specs
        self._specs = {n: m.__spec__ for n, m in sys.modules.copy().items() if _is_users(n, m)}
        if self._path == sys.path and all(self._specs.get(n) is spec for n, spec in old.items()):
            return None
        self._path = sys.path[:]
        root = logging.getLogger()
        level = root.level if root.handlers else None
        return Program(
            self._new_id(), self._path, str(Path.cwd()), dict(os.environ), level, self._namespace
        )


def _is_users(name: str, module: object) -> bool:
    # By its dict, since a lazy module imports more when it is asked for an attribute.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and name != "__main__" and not file.startswith(_INSTALLED)


def become(program: Program) -> None:
    """Sets up a fresh worker as its program is."""
    sys.path[:] = program.path
    os.environ.clear()
    os.environ.update(program.environment)
    if Path(program.directory).is_dir():
        os.chdir(program.directory)
    if program.log_level is not None:
        logging.basicConfig(level=program.log_level)
