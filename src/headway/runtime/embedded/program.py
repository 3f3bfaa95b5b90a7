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


class ProgramWatch:
    """A worker keeps the modules that it has imported, so a reload needs new workers."""

    def __init__(self, namespace: str, new_id: Callable[[], int]) -> None:
        self._namespace = namespace
        self._new_id = new_id
        self._program: Program | None = None
        self._module_count = 0
        self._specs: list[tuple[str, object]] = []  # of the user's own modules; a reload makes new

    def changed(self) -> Program | None:
        """The program as it is now, unless that is what the last call saw."""
        old, modules = self._program, sys.modules
        same = old and old.path == sys.path and old.directory == os.getcwd()  # noqa: PTH109
        for name, spec in self._specs:
            if getattr(modules.get(name), "__spec__", None) is not spec:
                same = False
        if not same or len(modules) != self._module_count:
            self._module_count = len(modules)
            self._specs = [(n, m.__spec__) for n, m in modules.copy().items() if _is_users(n, m)]
        if same:
            return None
        root = logging.getLogger()
        level = root.level if root.handlers else None
        self._program = Program(
            self._new_id(), sys.path[:], str(Path.cwd()), dict(os.environ), level, self._namespace
        )
        return self._program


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
