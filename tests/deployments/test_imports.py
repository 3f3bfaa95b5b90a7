import subprocess
import sys


def test_importing_serve_gives_its_modules_and_loads_nothing_heavy():
    script = """
import sys
from headway import serve
serve.config.AutoscalingConfig, serve.exceptions.RayServeException, serve.handle.DeploymentHandle
serve.context.ReplicaContext, serve.metrics.Counter, serve.schema.LoggingConfig
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"asyncio", "headway.server", "numpy", "pydantic", "starlette", "uvicorn", "yaml"}
    assert heavy.isdisjoint(loaded)
