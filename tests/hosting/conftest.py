from tests.runtime.conftest import gate, runtime, script

__all__ = ["gate", "runtime", "script"]
