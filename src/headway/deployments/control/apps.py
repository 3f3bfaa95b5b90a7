"""The controller's client: deploys, finds and deletes apps."""

import pickle
from dataclasses import replace
from types import EllipsisType
from typing import Any, TypeVar, cast

from headway.deployments.control.defaults import with_default_logging
from headway.deployments.control.protocol import ControllerProtocol, Overview
from headway.deployments.control.restarts import can_restart, digest_of
from headway.deployments.control.status import ProxyStatus, ServeStatus
from headway.deployments.control.system_actors import (
    CONTROLLER,
    ControlRef,
    call_control,
    find_actor,
    shared_actor,
)
from headway.deployments.errors import UnknownDeployment
from headway.deployments.graph.build import Handle, Override, build
from headway.deployments.logging_config import LoggingConfig
from headway.deployments.options import check_option
from headway.deployments.replica.context import ThisProcess
from headway.deployments.routing.handle import DeploymentHandle
from headway.deployments.routing.table_cache import current_table_cache
from headway.deployments.specs import AppSpec, DeploymentKey, RoutingTable
from headway.exceptions import HeadwayError, InvalidRequest, RayTaskError
from headway.runtime import api
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend, is_initialized

T = TypeVar("T")

DEFAULT_APP = "default"


def prepare(
    root: object,
    name: str,
    route_prefix: str | EllipsisType | None = ...,
    logging_config: object = None,
    override: Override | None = None,
    *,
    restart: bool = False,
) -> tuple[AppSpec, Handle]:
    """Checks and pickles an app for `begin_deploy`. With an ellipsis, its root sets the prefix.

    With `restart`, an app that is running and unchanged gets new replicas, as in Ray Serve.
    Built-in deployments keep theirs, and the weights in them.
    """
    if ThisProcess.is_importing:
        raise RuntimeError(
            "a replica imports the module that defines it, so serve.run there must stand under "
            '`if __name__ == "__main__":`'
        )
    check_option("name", name)
    if route_prefix is not ... and route_prefix is not None:
        check_option("route_prefix", route_prefix)
    logging_default = LoggingConfig._parse(logging_config)

    def specify(restarts: int) -> tuple[AppSpec, Handle]:
        app, handle = build(root, name, to_run=True, restarts=restarts, override=override)
        app = with_default_logging(app, logging_default)
        if route_prefix is not ...:
            entrypoint = replace(app.entrypoint, route_prefix=route_prefix)
            app = replace(app, entrypoint=entrypoint, requires_prefix=True)
        entrypoint = replace(app.entrypoint, digest=digest_of(app))
        environment = current_backend().environment()
        return replace(app, entrypoint=entrypoint, environment=environment), handle

    running = current_table_cache().fetch().entrypoints.get(name) if is_initialized() else None
    app, handle = specify(running.restarts if running else 0)
    if restart and running and running.digest == app.entrypoint.digest and can_restart(app):
        return specify(running.restarts + 1)
    return app, handle


def begin_deploy(app: AppSpec) -> ControlRef[RoutingTable]:
    """Pass the returned ref to `finish`."""
    return call_control(ensure_controller(), ControllerProtocol.deploy, app)


def ensure_controller() -> ObjectRef:
    if not find_actor(CONTROLLER):  # it starts every program's replicas, not only this one's
        current_backend().run_without_runtime_env(_start_controller)
    return _controller()


def _start_controller() -> None:
    if current_backend().is_cluster:  # its code must arrive before this program ends
        result(call_control(_controller(), ControllerProtocol.poll_table, 0))


def _controller() -> ObjectRef:
    from headway.deployments.control.controller import Controller  # slow to import

    return shared_actor(Controller, CONTROLLER, "head")


def result(answer: ControlRef[T]) -> T:
    """Waits for a control call. A `HeadwayError` is raised without its remote traceback."""
    try:
        return cast(T, api.get(answer))
    except RayTaskError as error:
        raise error.cause if isinstance(error.cause, HeadwayError) else error from None


def finish(change: ControlRef[RoutingTable]) -> None:
    """Waits for the controller to make a change, after which this process's calls see it."""
    table_cache = current_table_cache()
    table_cache.apply(result(change))
    table_cache.connect()


def wait_for_all(changes: list[Any]) -> None:
    """Raises as soon as any of these control calls fails."""
    while changes:
        (done,), changes = api.wait(changes)
        result(done)


def wait_until_begun(changes: list[Any]) -> None:
    """Raises if the controller refuses one of these changes at once, as for a prefix in use."""
    overview()  # the controller answers this after it has taken them up
    wait_for_all(api.wait(changes, num_returns=len(changes), timeout=0)[0])


def overview() -> Overview:
    if controller := find_actor(CONTROLLER):
        return result(call_control(controller, ControllerProtocol.overview))
    return Overview({}, set(), set())


def status() -> ServeStatus:
    """The deployments and apps: as a dict like `GET /status`, and in Ray Serve's attributes."""
    report, now = current_table_cache().fetch().status, overview()
    return ServeStatus(report, dict.fromkeys(now.http_nodes, ProxyStatus.HEALTHY), now.applications)


def get_app_handle(name: str = DEFAULT_APP) -> Handle:
    """The handle that `serve.run` returned for this app."""
    entrypoints = current_table_cache().fetch().entrypoints
    if name not in entrypoints:
        raise InvalidRequest(f"no app is named {name!r}; the apps are {list(entrypoints)}", "name")
    handle: Handle = pickle.loads(entrypoints[name].handle)
    return handle


def get_deployment_handle(deployment_name: str, app_name: str | None = None) -> DeploymentHandle:
    """`app_name` is needed only if several apps have a deployment of this name."""
    targets = current_table_cache().fetch().targets
    keys = [key for key in targets if key == DeploymentKey(app_name or key.app, deployment_name)]
    if here := ThisProcess.replica:
        keys = [key for key in keys if key.app == here.app_name] or keys
    if len(keys) != 1:
        known = [f"{key.deployment} in {key.app}" for key in keys or targets if not key.identity]
        problem = "several apps have a" if keys else "there is no"
        raise UnknownDeployment(f"{problem} deployment {deployment_name!r}; there are {known}")
    return (targets[keys[0]].traits.handle_class or DeploymentHandle)(keys[0])
