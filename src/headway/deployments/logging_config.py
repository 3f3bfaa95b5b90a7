"""How a deployment's own code logs, as Ray Serve's `logging_config` says it."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self

from headway.telemetry.logs import STANDARD_FIELDS
from headway.validation.values import BOOLEAN, OptionChecker, Rule, refusal

_LEVELS = ("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_NAMES = {logging.getLevelNamesMapping()[name]: name for name in _LEVELS}


class EncodingType(StrEnum):
    TEXT = "TEXT"
    JSON = "JSON"


_CHECKER = OptionChecker(
    encoding=Rule(lambda name: name in tuple(EncodingType), '"TEXT" or "JSON"'),
    log_level=Rule(
        lambda level: level in (*_LEVELS, *_NAMES) and level is not False,
        f"one of {', '.join(_LEVELS)}, or its number",
    ),
    logs_dir=Rule(lambda path: path is None or isinstance(path, str | os.PathLike), "a path"),
    enable_access_log=BOOLEAN,
    additional_log_standard_attrs=Rule(
        lambda names: (
            isinstance(names, list | tuple | set)
            and all(isinstance(name, str) and name in STANDARD_FIELDS for name in names)
        ),
        'a list of attributes that every log record has, such as "lineno"',
    ),
)


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    encoding: str = "TEXT"
    log_level: int | str = "INFO"
    """A number is turned into its level's name."""
    logs_dir: str | None = None
    """Each replica also writes its lines to a file in this folder."""
    enable_access_log: bool = True
    """Has no effect: a server logs its requests at the level `debug`, and replicas do not."""
    additional_log_standard_attrs: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            _CHECKER.check(name, value)
        if isinstance(self.log_level, int):
            object.__setattr__(self, "log_level", _NAMES[self.log_level])

    @classmethod
    def _parse(cls, value: Any) -> Self | None:
        """Raises `InvalidRequest`."""
        if isinstance(value, Mapping):
            return cls(**_CHECKER.given(value, [option.name for option in fields(cls)]))
        if value is None or isinstance(value, cls):
            return value
        raise refusal("logging_config", "be a dict or a LoggingConfig", value)
