"""The settings of a program, for `headway.init(job_config=...)`."""

from headway.runtime.api.configs import JobConfig

__all__ = ["JobConfig"]
