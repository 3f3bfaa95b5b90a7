"""`serve.run`, `delete` and `shutdown`. The HTTP server is imported only if there is a port."""

import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from headway.exceptions import InvalidRequest
from headway.runtime.session import current_backend, is_initialized
from headway.validation.values import int_rule

_GATEWAY = "gateway"


def start(
    proxy_location: str | None = None,
    http_options: HTTPOptions | Mapping[str, Any] | None = None,
) -> None:
    """Opens the port where all apps answer HTTP, by default 8000 on 127.0.0.1.

    It does nothing if a port is already open, whether by `start` or by `run`.
    """
    options = HTTPOptions._parse(http_options, proxy_location)
    apps.ensure_controller()
    if options and options.host and not find_actor(_GATEWAY):
        _open_port(options.host, options.port)
        _sync_servers()


def run(
    target: Any,
    blocking: bool = False,
    name: str = apps.DEFAULT_APP,
    route_prefix: str | EllipsisType | None = ...,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    api_key: str | None = None,
    keys: str | Path | None = None,
    allowed_origins: Sequence[str] | None = None,
    allowed_hosts: Sequence[str] | None = None,
) -> Any:
    """Starts an app, or updates the one of this name, and returns its handle once it is ready.

    With a `port`, all apps answer HTTP there. `route_prefix` is "/" by default, or "/NAME" if that
    is taken. With `blocking`, it waits for Ctrl-C or SIGTERM, and then shuts down.

    `api_key`, the file `keys`, `allowed_origins` and `allowed_hosts` guard the port, as the flags
    of `headway serve` do. A later call for that port replaces the keys or the list that it gives,
    and leaves the rest in force.
    """
    if not isinstance(blocking, bool):
        raise InvalidRequest(
            f"blocking must be True or False; got {blocking!r:.60}. An app's name is given as "
            "serve.run(app, name=...)",
            "blocking",
        )
    if blocking and threading.current_thread() is not threading.main_thread():
        raise InvalidRequest("blocking=True waits for a signal, so it needs the main thread")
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
    handle, change = apps.begin_deploy(target, name, route_prefix)
    apps.finish(change)
    _sync_servers()
    if blocking:
        _wait_for_signal()
        shutdown()
    return handle


def delete(name: str) -> None:
    """Lets an app's calls finish, and ends its replicas. An unknown name is ignored."""
    if controller := find_actor(CONTROLLER):
        apps.finish(call_control(controller, ControllerProtocol.delete, name))
    _sync_servers()


def shutdown() -> None:
    """Closes the ports that `run` opened, and deletes every app."""
    if not is_initialized():
        return
    if gateway := find_actor(_GATEWAY):
        from headway.server.gateway import Gateway

        apps.result(call_control(gateway, Gateway.close))
        current_backend().kill(gateway, no_restart=True)
    if controller := find_actor(CONTROLLER):
        apps.finish(call_control(controller, ControllerProtocol.delete_all))
        apps.result(call_control(controller, ControllerProtocol.wait_for_servers))


def _open_port(
    host: str,
    port: int,
    api_key: str | None = None,
    keys: str | Path | None = None,
    allowed_origins: Sequence[str] | None = None,
    allowed_hosts: Sequence[str] | None = None,
) -> None:
    from headway.server.gateway import Gateway
    from headway.server.keys import ApiKeys
    from headway.server.sites import AllowedSites

    has_keys = api_key is not None or keys is not None
    accepted = ApiKeys(api_key, None if keys is None else Path(keys)) if has_keys else None
    sites = AllowedSites.parse(allowed_origins, allowed_hosts)
    gateway = shared_actor(Gateway, _GATEWAY, "here")
    apps.result(call_control(gateway, Gateway.open, host, port, accepted, sites))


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
