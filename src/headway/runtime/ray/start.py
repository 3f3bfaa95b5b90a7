"""Starts a local Ray, or joins a cluster. Ray is slow to import, so the checks come first."""

import json
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from headway.device.machine import usable_cores
from headway.exceptions import RaySystemError
from headway.runtime.options import ProgramOptions, RuntimeOptions
from headway.runtime.ray import preflight
from headway.runtime.ray.local_node import LocalNode
from headway.telemetry import logs

if TYPE_CHECKING:
    from headway.runtime.backend import RuntimeBackend

logger = logging.getLogger("headway.runtime.ray.start")


def start(options: RuntimeOptions, program: ProgramOptions) -> "RuntimeBackend":
    params: dict[str, object] = {
        "num_cpus": usable_cores() if options.num_cpus is None else options.num_cpus,
        "num_gpus": options.num_gpus,
        "resources": dict(options.resources),
        "labels": dict(options.labels),
        "memory": options._memory,
        "object_store_memory": options.object_store_memory,
        "_system_config": dict(options._system_config),
    }
    if options.object_spilling_directory:
        params["object_spilling_directory"] = str(
            Path(options.object_spilling_directory).absolute()
        )
    with ExitStack() as cleanup:
        folder = tempfile.mkdtemp(prefix="ray-")
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        node = LocalNode(folder, None, params)
        cleanup.callback(node.stop, graceful=False)

        from headway.runtime.ray.connect import connect

        return connect(node.started.address, options.starvation, program, cleanup, is_fixed=True)


def attach(address: str, options: RuntimeOptions, program: ProgramOptions) -> "RuntimeBackend":
    options.refuse_all_but("starvation_seconds", "starvation_share")  # these are per driver
    if logs.current_format():  # Ray would prefix the workers' log lines, and merge similar ones
        os.environ.update(RAY_DISABLE_WORKER_LOG_PREFIX="1", RAY_DEDUP_LOGS="0")
    address = _find_cluster() if address == "auto" else address
    preflight.require_ray(as_client=address.startswith(preflight.CLIENT_SCHEME))
    preflight.check_reachable(address)

    from headway.runtime.ray.connect import connect

    with ExitStack() as cleanup:
        backend = connect(address, options.starvation, program, cleanup, is_fixed=False)
    if settings := preflight.missing_settings(backend.cluster.system_config()):
        _warn_once(address, json.dumps(settings))
    return backend


def _find_cluster() -> str:
    if preflight.has_ray():
        from headway.runtime.ray.internals import find_address

        if address := find_address():
            return address
    raise RaySystemError(
        'address="auto" found no `headway serve` of yours and no Ray cluster; start one, or leave '
        "the address out"
    )


@cache
def _warn_once(address: str, settings: str) -> None:
    logger.warning(
        "On the cluster at %s, one program's tasks can keep another's urgent ones waiting. "
        "Start its head with --system-config='%s'",
        address,
        settings,
    )
