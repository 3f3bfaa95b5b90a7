"""Starts and stops Serve and its apps. The HTTP server is imported only if there is a port."""

import logging
import signal
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any

from headway.deployments.control import apps
from headway.deployments.control.protocol import ControllerProtocol
from headway.deployments.control.system_actors import (
    CONTROLLER,
    call_control,
    find_actor,
    shared_actor,
)
from headway.deployments.http_options import HTTPOptions
from headway.deployments.logging_config import LoggingConfig
from headway.deployments.options import check_option
from headway.exceptions import InvalidRequest
from headway.runtime.session import current_backend, is_initialized
from headway.validation.values import InvalidType, int_rule, is_a, refusal

logger = logging.getLogger("headway.serve")

LoggingOption = LoggingConfig | Mapping[str, Any] | None

_GATEWAY = "gateway"
_NO_EFFECT = {"_local_testing_mode", "detached"}
"""Ray Serve's arguments that change no result."""
_LACKING = {"controller_options", "external_scaler_enabled", "grpc_options", "tracing_config"}
"""Ray Serve's arguments that are accepted only if they ask for nothing."""


@dataclass(frozen=True)
class RunTarget:
    """An app for `run_many`, with the arguments that `run` would take."""

    target: Any
    name: str = apps.DEFAULT_APP
    route_prefix: str | EllipsisType | None = ...
    logging_config: LoggingOption = None


def start(
    proxy_location: str | None = None,
    http_options: HTTPOptions | Mapping[str, Any] | None = None,
    *,
    logging_config: LoggingOption = None,
    **others: Any,
) -> None:
    """Opens the port where all apps answer HTTP, by default 8000 on 127.0.0.1.

    It opens none if a port or `headway serve` already answers for this runtime. `logging_config`
    is the default for the apps that are run afterwards.
    """
    _refuse(others, "start")
    options = HTTPOptions._parse(http_options, proxy_location)
    logging_default = LoggingConfig._parse(logging_config)
    controller = apps.ensure_controller()
    if logging_default:
        set_default = ControllerProtocol.set_default_logging
        apps.result(call_control(controller, set_default, logging_default))
    if not (options and options.host):
        return
    if not (now := apps.overview()).http_nodes:
        _open_port(options.host, options.port, timeout=options.request_timeout_s)
        _sync_servers()
    elif http_options and (options.host, options.port) not in now.ports:
        logger.warning("Apps already answer HTTP, so serve.start has ignored its http_options")


def run(
    target: Any,
    blocking: bool = False,
    name: str = apps.DEFAULT_APP,
    route_prefix: str | EllipsisType | None = ...,
    logging_config: LoggingOption = None,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    api_key: str | None = None,
    keys: str | Path | None = None,
    allowed_origins: Sequence[str] | None = None,
    allowed_hosts: Sequence[str] | None = None,
    **others: Any,
) -> Any:
    """Starts an app, or updates the one of this name, and returns its handle once it is ready.

    All apps answer HTTP at `port`, or where `start` said. `route_prefix` is "/" by default, or
    "/NAME" if that is taken. With `blocking`, it waits for Ctrl-C or SIGTERM, and then shuts down.
    `logging_config` is the default for the app's deployments.

    `api_key`, the file `keys`, `allowed_origins` and `allowed_hosts` guard the port, as the flags
    of `headway serve` do. A later call for that port replaces the keys or the list that it gives,
    and leaves the rest in force.
    """
    _refuse(others, "run")
    _check_blocking(blocking)
    has_keys = api_key is not None or keys is not None
    if has_keys and port is None:
        raise InvalidRequest("api_key and keys guard a port; give port too", "port")
    if port is None and (allowed_origins is not None or allowed_hosts is not None):
        raise InvalidRequest(
            "allowed_origins and allowed_hosts are a port's; give port too", "port"
        )
    if not isinstance(keys, str | Path | None):
        raise InvalidRequest("keys must be the path of a TOML file", "keys")
    if port is not None:
        int_rule("from 1 to 65535", 1, 65535).check("port", port)
        _open_port(host, port, api_key, keys, allowed_origins, allowed_hosts)
    return run_many([RunTarget(target, name, route_prefix, logging_config)], blocking)[0]


def run_many(
    targets: Sequence[RunTarget],
    blocking: bool = False,
    wait_for_ingress_deployment_creation: bool = True,
    wait_for_applications_running: bool = True,
    **others: Any,
) -> list[Any]:
    """Starts apps side by side, and returns their handles. If one fails, the others still run.

    Without `wait_for_applications_running`, calls wait for the replicas, and a failure shows only
    in `status`. `wait_for_ingress_deployment_creation` has no effect.
    """
    _refuse(others, "run_many")
    _check_blocking(blocking)
    if not (isinstance(targets, Sequence) and targets and all(map(is_a(RunTarget), targets))):
        raise refusal("targets", "be a list of one or more serve.RunTarget", targets)
    prepared = [
        apps.prepare(each.target, each.name, each.route_prefix, each.logging_config, restart=True)
        for each in targets
    ]
    [(name, times)] = Counter(each.name for each in targets).most_common(1)
    if times > 1:
        raise InvalidRequest(f"{times} targets are named {name!r}; give each its own name", "name")
    changes = [apps.begin_deploy(app) for app, _ in prepared]
    if wait_for_applications_running:
        apps.wait_for_all(changes)
        for change in changes:
            apps.finish(change)
    else:
        apps.wait_until_begun(changes)
    _sync_servers()
    if blocking:
        _wait_for_signal()
        shutdown()
    return [handle for _, handle in prepared]


def delete(name: str, _blocking: bool = True) -> None:
    """Lets an app's calls finish, and ends its replicas. An unknown name is ignored."""
    check_option("name", name)
    if controller := find_actor(CONTROLLER):
        change = call_control(controller, ControllerProtocol.delete, name)
        if not _blocking:
            return
        apps.finish(change)
    _sync_servers()


def shutdown() -> None:
    """Closes the ports that `start` and `run` opened, and deletes every app."""
    if not is_initialized():
        return
    if gateway := find_actor(_GATEWAY):
        from headway.server.gateway import Gateway

        apps.result(call_control(gateway, Gateway.close))
        current_backend().kill(gateway, no_restart=True)
    if controller := find_actor(CONTROLLER):
        apps.finish(call_control(controller, ControllerProtocol.delete_all))
        apps.result(call_control(controller, ControllerProtocol.wait_for_servers))


async def shutdown_async() -> None:
    """`shutdown`, without blocking the event loop."""
    import asyncio  # slow to import, and a program that awaits nothing need not

    await asyncio.to_thread(shutdown)


def _refuse(arguments: Mapping[str, Any], function: str) -> None:
    for name, value in arguments.items():
        if name not in _NO_EFFECT and (value or name not in _LACKING):
            raise InvalidType(f"{name} is not an argument of serve.{function} here", name)


def _check_blocking(blocking: object) -> None:
    if not isinstance(blocking, bool):
        raise InvalidRequest(
            f"blocking must be True or False; got {blocking!r:.60}. An app's name is given as "
            "serve.run(app, name=...)",
            "blocking",
        )
    if blocking and threading.current_thread() is not threading.main_thread():
        raise InvalidRequest("blocking=True waits for a signal, so it needs the main thread")


def _open_port(
    host: str,
    port: int,
    api_key: str | None = None,
    keys: str | Path | None = None,
    allowed_origins: Sequence[str] | None = None,
    allowed_hosts: Sequence[str] | None = None,
    timeout: float | None = None,
) -> None:
    from headway.server.gateway import Gateway
    from headway.server.keys import ApiKeys
    from headway.server.sites import AllowedSites

    has_keys = api_key is not None or keys is not None
    accepted = ApiKeys(api_key, None if keys is None else Path(keys)) if has_keys else None
    sites = AllowedSites.parse(allowed_origins, allowed_hosts)
    gateway = shared_actor(Gateway, _GATEWAY, "here")
    apps.result(call_control(gateway, Gateway.open, host, port, accepted, sites, timeout))
    record = ControllerProtocol.record_port
    apps.result(call_control(apps.ensure_controller(), record, host, port, current_backend().node))


def _sync_servers() -> None:
    """Returns once each `headway serve`, and the ports of `run`, have the current routing table."""
    if controller := find_actor(CONTROLLER):
        apps.result(call_control(controller, ControllerProtocol.wait_for_servers))
    if gateway := find_actor(_GATEWAY):
        from headway.server.gateway import Gateway

        apps.result(call_control(gateway, Gateway.sync))


def _wait_for_signal() -> None:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
    finally:
        signal.signal(signal.SIGTERM, previous)
