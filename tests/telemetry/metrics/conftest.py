from tests.deployments.conftest import http, port
from tests.runtime.conftest import gate, runtime

__all__ = ["gate", "http", "port", "runtime"]
