"""Ray's classes for the settings of a program or a task. Each is checked where it is made."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from headway.exceptions import InvalidRequest
from headway.runtime.assignment import variables_of
from headway.runtime.options import check_option, check_options
from headway.telemetry import logs
from headway.validation.values import refusal


class RuntimeEnv(dict[str, Any]):
    """A `runtime_env` made from keywords, such as `env_vars`. A plain dict does as well."""

    def __init__(self, **fields: Any) -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None})
        check_option("runtime_env", self)

    def env_vars(self) -> dict[str, str]:
        return dict(variables_of(self))

    def working_dir(self) -> str | None:
        return self.get("working_dir")

    def py_modules(self) -> list[str]:
        return list(self.get("py_modules", ()))

    def set(self, name: str, value: Any) -> None:
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def serialize(self) -> str:
        return json.dumps(self, sort_keys=True)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> Self:
        return cls(**json.loads(serialized_runtime_env))


class RuntimeEnvConfig(dict[str, Any]):
    """The `config` of a `runtime_env`, which says how Ray installs it."""

    def __init__(self, setup_timeout_seconds: int = 600, eager_install: bool = True) -> None:
        super().__init__(setup_timeout_seconds=setup_timeout_seconds, eager_install=eager_install)


class JobConfig:
    """A program's namespace and `runtime_env`, for `init(job_config=...)`. Those that `init` is
    given itself win. `metadata` is only kept here."""

    def __init__(
        self,
        *,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
        **others: object,
    ) -> None:
        for name, value in others.items():
            if value:
                raise InvalidRequest(f"JobConfig has no option {name}", name)
        self.metadata = dict(metadata or {})
        self.set_runtime_env(runtime_env)
        self.set_ray_namespace(ray_namespace)
        self.set_default_actor_lifetime(default_actor_lifetime)

    def set_runtime_env(self, runtime_env: Mapping[str, Any] | None) -> None:
        check_options({"runtime_env": runtime_env})
        self.runtime_env = runtime_env or {}

    def set_ray_namespace(self, ray_namespace: str | None) -> None:
        check_options({"namespace": ray_namespace})
        self.ray_namespace = ray_namespace

    def set_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        if default_actor_lifetime != "non_detached":
            rule = 'be "non_detached", so give each actor its own lifetime'
            raise refusal("default_actor_lifetime", rule, default_actor_lifetime)


@dataclass(frozen=True)
class LoggingConfig:
    """For `init(logging_config=...)`: the program and its workers log in Headway's format."""

    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: Any = ()
    """Accepted for Ray's sake. The format is fixed."""

    def __post_init__(self) -> None:
        if self.encoding not in ("TEXT", "JSON"):
            raise refusal("encoding", 'be "TEXT" or "JSON"', self.encoding)
        if not (type(self.log_level) is int or self.log_level in logging.getLevelNamesMapping()):
            raise refusal("log_level", 'be a level such as "INFO"', self.log_level)

    def _apply(self) -> None:
        level = logging.getLevelNamesMapping().get(str(self.log_level), self.log_level)
        logs.configure("json" if self.encoding == "JSON" else "text", int(level))
