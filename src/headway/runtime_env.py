"""Values for the option `runtime_env`, besides plain dicts."""

from headway.runtime.api.configs import RuntimeEnv, RuntimeEnvConfig

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]
