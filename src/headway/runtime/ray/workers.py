"""What one of Ray's workers needs to know of the program whose work it runs."""

import os
import pickle
import signal
import sys
from functools import lru_cache
from threading import current_thread, main_thread
from typing import Any, NamedTuple

import ray

from headway.runtime import session
from headway.runtime.rpc.descriptors import allow_many_files
from headway.runtime.rpc.messages import TelemetryConfig
from headway.telemetry import logs


class Setup(NamedTuple):
    address: str
    namespace: str
    starvation: tuple[float, float]
    is_fixed: bool
    path: list[str]
    """Of use where the nodes share the program's files. Elsewhere `runtime_env` ships them."""
    reporting: TelemetryConfig


class Environment(NamedTuple):
    setup: bytes
    runtime_env: dict[str, Any]


@lru_cache(maxsize=1)
def worker_client(pickled: bytes) -> Any:
    """This worker's `RayClient`."""
    from headway.runtime.ray.client import RayClient  # which refers to this module

    setup: Setup = pickle.loads(pickled)
    sys.path += [entry for entry in setup.path if entry not in sys.path]
    setup.reporting.apply()
    logs.take_over("ray")
    # Ray cancels a task with SIGINT, which a node that was started in the background ignores.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN and current_thread() is main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _hide_other_gpus()
    allow_many_files()
    if not session.is_initialized():
        session.use_backend(RayClient(*setup[:3], is_fixed=setup.is_fixed, disconnect=lambda: None))
    client: Any = session.current_backend()
    client.work_for(setup.namespace, Environment(pickled, {}))
    return client


def _hide_other_gpus() -> None:
    """A node can be started so that Ray only assigns GPUs, and all of its workers would then use
    the first. Ray hides the others itself from this worker's later tasks."""
    was_off = os.environ.pop("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", None)
    if was_off and (gpus := ray.get_runtime_context().get_accelerator_ids()["GPU"]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
