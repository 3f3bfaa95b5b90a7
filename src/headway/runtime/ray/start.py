"""Starts a local Ray, or joins a cluster. Importing Ray is slow, so it comes last."""

import json
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from headway.device.machine import usable_cores
from headway.exceptions import RaySystemError
from headway.runtime.options import ProgramOptions, RuntimeOptions
from headway.runtime.ray.addresses import CLIENT, check_reachable
from headway.runtime.ray.extra import has_ray, require_ray
from headway.runtime.ray.node import LocalNode
from headway.runtime.ray.settings import lacking
from headway.telemetry import logs

if TYPE_CHECKING:
    from headway.runtime.backend import RuntimeBackend

logger = logging.getLogger("headway.runtime.ray.start")


def start(options: RuntimeOptions, program: ProgramOptions) -> "RuntimeBackend":
    arguments = {
        "num_cpus": usable_cores() if options.num_cpus is None else options.num_cpus,
        "num_gpus": options.num_gpus,
        "resources": dict(options.resources),
        "object_store_memory": options.object_store_memory,
        "_system_config": dict(options._system_config),
    }
    with ExitStack() as undo:
        folder = tempfile.mkdtemp(prefix="ray-")
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        node = LocalNode(folder, None, arguments)
        undo.callback(node.stop, graceful=False)

        from headway.runtime.ray.joining import join

        return join(node.address, options.starvation, program, undo, is_fixed=True)


def attach(address: str, options: RuntimeOptions, program: ProgramOptions) -> "RuntimeBackend":
    options.refuse_all_but("starvation_seconds", "starvation_share")  # each program has a queue
    if logs.current_format():  # Ray would put a prefix on the workers' lines, and merge alike ones
        os.environ.update(RAY_DISABLE_WORKER_LOG_PREFIX="1", RAY_DEDUP_LOGS="0")
    address = _found() if address == "auto" else address
    require_ray(as_client=address.startswith(CLIENT))
    check_reachable(address)

    from headway.runtime.ray.joining import join

    with ExitStack() as undo:
        backend = join(address, options.starvation, program, undo, is_fixed=False)
    if settings := lacking(backend.cluster.system_config()):
        _warn_once(address, json.dumps(settings))
    return backend


def _found() -> str:
    if has_ray():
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
