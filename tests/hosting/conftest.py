from tests.deployments.conftest import http, port
from tests.runtime.conftest import gate, runtime, script

__all__ = ["gate", "http", "port", "runtime", "script"]
