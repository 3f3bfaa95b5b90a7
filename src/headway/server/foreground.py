"""A server in this process: it deploys its targets, and answers HTTP until it is stopped."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from headway.deployments.control import apps
from headway.deployments.control.controller_watch import watch_controller
from headway.deployments.control.system_actors import control
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import RoutingTable
from headway.exceptions import DeploymentUnavailableError
from headway.runtime.refs import ObjectRef
from headway.runtime.session import announce, current_backend
from headway.server.keys import ApiKeys
from headway.server.sites import AllowedSites
from headway.server.transport.listener import Listener

if TYPE_CHECKING:
    from headway.server.transport.server import HttpServer


def serve_until_stopped(
    targets: Mapping[str, Any],
    listener: Listener,
    keys: ApiKeys | None,
    data_dir: Path | None,
    on_ready: Callable[[RoutingTable], None],
    sites: AllowedSites,
) -> None:
    """What `headway serve` does. `targets` are bound apps, by name."""
    watch: asyncio.Task[str | None] | None = None

    async def stop_without_controller(directory: RoutingTableCache) -> str | None:
        problem = await watch_controller(directory)
        if current_backend().is_cluster:  # where the replicas may answer without the head
            return None
        server.stop()
        return problem

    def ready(directory: RoutingTableCache) -> None:
        nonlocal watch
        watch = asyncio.create_task(stop_without_controller(directory))
        on_ready(directory.table)

    server, directory = _prepare(
        targets, listener, keys, data_dir, ready, sites, handles_signals=True
    )
    announce()
    server.run([listener.socket])
    if watch and not watch.cancelled() and (problem := watch.result()):
        raise DeploymentUnavailableError(problem)
    _sign_off(directory)
    if current_backend().is_cluster:  # where apps outlive this program, and others' must
        for name in targets:
            _change(directory, "delete", name)
    elif server.drained:
        _change(directory, "delete_all")


@contextmanager
def serving_privately(targets: Mapping[str, Any], api_key: str, data_dir: Path) -> Iterator[str]:
    """Yields the URL of a server on another thread, for this program's own use."""
    listener, ready = Listener("127.0.0.1", 0), Event()
    keys = ApiKeys(api_key)
    server, directory = _prepare(
        targets,
        listener,
        keys,
        data_dir,
        lambda _: ready.set(),
        AllowedSites(),
        handles_signals=False,
    )
    thread = Thread(target=server.run, args=([listener.socket],), daemon=True)
    thread.start()
    while thread.is_alive() and not ready.wait(1):
        pass
    try:
        yield listener.url
    finally:
        server.stop_threadsafe()
        thread.join()
        _sign_off(directory)


def _change(directory: RoutingTableCache, method: str, *args: Any) -> None:
    """The server's watch has ended with its event loop, and the controller may be frozen."""

    async def wait_for(change: ObjectRef) -> None:
        watch = asyncio.create_task(watch_controller(directory))
        await asyncio.gather(change, return_exceptions=True)  # `finish` raises them
        watch.cancel()

    if controller := directory.connect():
        asyncio.run(wait_for(change := control(controller, method, *args)))
        apps.finish(change)


def _sign_off(directory: RoutingTableCache) -> None:
    """Or other programs' next change would wait for this port to take it up."""
    with directory.backend.loop:
        port, directory.port = directory.port, None
        if directory.controller:
            control(directory.controller, "forget_port", port)


def _prepare(
    targets: Mapping[str, Any],
    listener: Listener,
    keys: ApiKeys | None,
    data_dir: Path | None,
    on_ready: Callable[[RoutingTableCache], None],
    sites: AllowedSites,
    *,
    handles_signals: bool,
) -> tuple["HttpServer", RoutingTableCache]:
    if not targets:  # or it would never hear of the apps that other programs add
        apps.ensure_controller()
    changes = [apps.begin_deploy(root, name, ...)[1] for name, root in targets.items()]

    # These load while the replicas start.
    from headway.jobs.store import store_for
    from headway.server.app import MAX_QUEUED, create_app
    from headway.server.middleware.origins import CheckSites
    from headway.server.routes.apps import warn_of_hidden_apps
    from headway.server.transport.server import HttpServer

    store = store_for(data_dir, listener.port)
    apps.finish_all(changes)
    directory = RoutingTableCache(current_backend(), MAX_QUEUED)
    directory.port = f"process {os.getpid()} on {directory.backend.node}"
    routes = create_app(directory, store, keys=keys)
    app = CheckSites(routes, listener, sites, has_keys=keys is not None)
    warn_of_hidden_apps(directory.fetch())
    gc.freeze()  # or a full collection would stall every stream to walk start-up's objects
    server = HttpServer(app, listener, lambda: on_ready(directory), handles_signals=handles_signals)
    return server, directory
