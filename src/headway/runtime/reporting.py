"""How a program logs and traces, which its workers copy."""

import logging
from typing import NamedTuple

from headway.telemetry import logs, tracing


class Reporting(NamedTuple):
    log_level: int | None
    """None if the program has not set logging up."""
    log_format: logs.Format | None
    collector: str | None

    @staticmethod
    def current() -> "Reporting":
        level = logging.root.level if logging.root.handlers else None
        return Reporting(level, logs.current_format(), tracing.current_collector())

    def apply(self) -> None:
        if self.log_format:
            logs.configure(self.log_format, self.log_level or logging.NOTSET)
        elif self.log_level is not None:
            logging.basicConfig(level=self.log_level)
        if self.collector:
            tracing.start(self.collector)
