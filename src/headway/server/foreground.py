"""A server in this process: it deploys its apps, and answers HTTP until it is stopped."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from headway.deployments.control import apps
from headway.deployments.control.protocol import ControllerProtocol, server_name
from headway.deployments.control.supervision import watch_controller
from headway.deployments.control.system_actors import ControlRef, call_control
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import AppSpec, RoutingTable
from headway.exceptions import DeploymentUnavailableError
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
    timeout: float | None = None,
) -> None:
    """What `headway serve` does. `targets` are bound or prepared apps, by name.

    `timeout`, in seconds, is for requests without `X-Timeout`.
    """
    watch: asyncio.Task[str | None] | None = None

    async def stop_without_controller() -> str | None:
        problem = await watch_controller(table_cache)
        if current_backend().is_cluster:  # where replicas go on answering without the head node
            return None
        server.stop()
        return problem

    def ready() -> None:
        nonlocal watch
        watch = asyncio.create_task(stop_without_controller())
        on_ready(table_cache.table)

    server, table_cache = _deploy(targets, listener, keys, data_dir, sites, ready, timeout)
    server.handles_signals = True
    announce(f"{listener.url}, pid {os.getpid()}, apps: {', '.join(targets) or 'none'}")
    server.run()
    if watch and not watch.cancelled() and (problem := watch.result()):
        raise DeploymentUnavailableError(problem)
    _unregister(table_cache)
    if current_backend().is_cluster:  # where other programs' apps must outlive this one
        for name in targets:
            if controller := table_cache.connect():
                _finish(table_cache, call_control(controller, ControllerProtocol.delete, name))
    elif server.drained and (controller := table_cache.connect()):
        _finish(table_cache, call_control(controller, ControllerProtocol.delete_all))


@contextmanager
def serving_privately(targets: Mapping[str, Any], api_key: str, data_dir: Path) -> Iterator[str]:
    """Yields the URL of a server on another thread, for this program's own use."""
    listener, keys, ready = Listener("127.0.0.1", 0), ApiKeys(api_key), Event()
    server, table_cache = _deploy(targets, listener, keys, data_dir, AllowedSites(), ready.set)
    thread = Thread(target=server.run, daemon=True)
    thread.start()
    while thread.is_alive() and not ready.wait(1):
        pass
    try:
        yield listener.url
    finally:
        server.stop_threadsafe()
        thread.join()
        _unregister(table_cache)


def _deploy(
    targets: Mapping[str, Any],
    listener: Listener,
    keys: ApiKeys | None,
    data_dir: Path | None,
    sites: AllowedSites,
    on_ready: Callable[[], None],
    timeout: float | None = None,
) -> tuple["HttpServer", RoutingTableCache]:
    """Returns once the apps are ready, with a server that has yet to be run."""
    if not targets:  # without a controller, the server would never see other programs' apps
        apps.ensure_controller()
    changes = [
        apps.begin_deploy(root if isinstance(root, AppSpec) else apps.prepare(root, name)[0])
        for name, root in targets.items()
    ]

    # These load while the replicas start.
    from headway.jobs.store import store_for
    from headway.server.app import MAX_QUEUED, create_app
    from headway.server.middleware.origins import CheckSites
    from headway.server.middleware.timeout import with_timeout
    from headway.server.routes.apps import warn_of_hidden_apps
    from headway.server.transport.server import HttpServer

    store = store_for(data_dir, listener.port)
    apps.wait_for_all(changes)
    table_cache = RoutingTableCache(current_backend(), MAX_QUEUED)
    table_cache.server_name = server_name(os.getpid(), current_backend().node)
    routes = create_app(table_cache, store, keys=keys)
    app = CheckSites(routes, listener, sites, has_keys=keys is not None)
    warn_of_hidden_apps(table_cache.fetch())
    gc.freeze()  # or a full collection would stall every stream to walk start-up's objects
    return HttpServer(with_timeout(app, timeout), listener, on_ready), table_cache


def _finish(table_cache: RoutingTableCache, change: ControlRef[RoutingTable]) -> None:
    """`apps.finish`, restarting a frozen controller meanwhile: the server's own watch has ended."""

    async def wait() -> None:
        watch = asyncio.create_task(watch_controller(table_cache))
        await asyncio.gather(change, return_exceptions=True)  # `apps.finish` raises the error
        watch.cancel()

    asyncio.run(wait())
    apps.finish(change)


def _unregister(table_cache: RoutingTableCache) -> None:
    """Without this, another program's next change to an app would wait for this server."""
    with table_cache.backend.loop:
        name, table_cache.server_name = table_cache.server_name, None
        if table_cache.controller and name:
            call_control(table_cache.controller, ControllerProtocol.unregister_server, name)
