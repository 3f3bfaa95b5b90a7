"""Describes a driver to its workers, and notices when the driver's code has changed."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from headway.runtime.rpc.messages import DriverConfig, TelemetryConfig
from headway.runtime.rpc.serialization import users_file

_UNSET = re.compile(r"\$\{[A-Z0-9_]+\}")


class _ImportCounter:
    """A finder that counts imports and reloads, so a submission need not scan every module."""

    count = 0

    @classmethod
    def find_spec(cls, *_: object, **__: object) -> None:
        cls.count += 1


class DriverConfigWatcher:
    """A worker keeps the modules that it has imported, so a reload needs new workers."""

    def __init__(self, namespace: str, new_id: Callable[[], int]) -> None:
        self._namespace = namespace
        self._new_id = new_id
        self._path: list[str] | None = None
        self.reloads = 0
        self._imports = 0
        self._specs: dict[str, object] = {}  # of the user's own modules; a reload makes new ones
        if _ImportCounter not in sys.meta_path:
            sys.meta_path.insert(0, _ImportCounter)

    def changed(self) -> DriverConfig | None:
        """A new config, or None if the current workers would still run the same code."""
        if self._imports == _ImportCounter.count and self._path == sys.path:
            return None
        self._imports = _ImportCounter.count
        old, modules = self._specs, sys.modules.copy().items()
        self._specs = {n: m.__spec__ for n, m in modules if n != "__main__" and users_file(m)}
        reloaded = any(self._specs.get(name) is not spec for name, spec in old.items())
        if self._path == sys.path and not reloaded:
            return None
        self.reloads += reloaded
        self._path = sys.path[:]
        return current_config(self._new_id(), self._namespace)


def current_config(id: int, namespace: str) -> DriverConfig:
    try:
        directory = str(Path.cwd())
    except FileNotFoundError:
        directory = None
    telemetry = TelemetryConfig.current()
    return DriverConfig(id, sys.path[:], directory, dict(os.environ), telemetry, namespace)


def apply_config(config: DriverConfig, variables: Mapping[str, str]) -> None:
    """Makes a fresh worker like its driver. `variables` are its work's own `env_vars`.

    As in Ray, a value may use the driver's variables: "${PATH}:/opt/bin".
    """
    sys.path[:] = config.path
    os.environ.clear()
    os.environ.update(config.environment)
    given = {**config.variables, **variables}.items()
    os.environ.update({name: _UNSET.sub("", os.path.expandvars(text)) for name, text in given})
    if config.working_dir and Path(config.working_dir).is_dir():
        os.chdir(config.working_dir)
    config.telemetry.apply()
