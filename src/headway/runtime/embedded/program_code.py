"""A program's `working_dir` and `py_modules`. Workers share its disk, so nothing is copied."""

import tempfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from headway.exceptions import InvalidRequest

CODE_KEYS = "working_dir", "py_modules"


class ProgramCode(NamedTuple):
    working_dir: Path | None
    modules: list[Path]
    """Each is a package's folder or a module's file."""

    @staticmethod
    def of(runtime_env: Mapping[str, Any] | None) -> "ProgramCode":
        """Raises `InvalidRequest` for a URI, an archive or a path that does not exist."""
        folder, modules = map((runtime_env or {}).get, CODE_KEYS)
        if not isinstance(modules or [], list):
            raise _refusal("py_modules", "a list", modules)
        return ProgramCode(_folder(folder) if folder else None, list(map(_module, modules or [])))

    def import_path(self, scratch: Path) -> list[str]:
        """Links the modules in a new folder, so that their neighbours do not become importable."""
        path = [str(self.working_dir)] if self.working_dir else []
        if self.modules:
            path.append(tempfile.mkdtemp(prefix="modules-", dir=scratch))
            for name, module in {each.name: each for each in reversed(self.modules)}.items():
                Path(path[-1], name).symlink_to(module)
        return path


def _folder(given: object) -> Path:
    if isinstance(given, str | PathLike) and Path(given).is_dir():
        return Path(given).resolve()
    raise _refusal("working_dir", "a local folder", given)


def _module(given: object) -> Path:
    found = given
    if isinstance(given, ModuleType):
        found = next(iter(getattr(given, "__path__", ())), getattr(given, "__file__", None))
    if isinstance(found, str | PathLike):
        path = Path(found)
        if path.is_dir() or (path.suffix == ".py" and path.is_file()):
            return path.resolve() if path.name in ("", "..") else path.absolute()
    raise _refusal("py_modules", "modules, or local folders and .py files", given)


def _refusal(key: str, expected: str, given: object) -> InvalidRequest:
    return InvalidRequest(
        f"runtime_env's {key} must be {expected}; got {given!r:.100}. A URI or an archive needs "
        'backend="ray"',
        "runtime_env",
    )
