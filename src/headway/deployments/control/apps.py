"""Starts, finds and ends apps."""

import pickle
from dataclasses import replace
from types import EllipsisType
from typing import Any

from headway.deployments.control.system_actors import CONTROLLER, control, find_actor, shared_actor
from headway.deployments.graph.build import Handle, build
from headway.deployments.options import check_option
from headway.deployments.replica.context import ThisProcess
from headway.deployments.routing.handle import DeploymentHandle
from headway.deployments.routing.table_cache import current_table_cache
from headway.deployments.specs import DeploymentKey
from headway.exceptions import HeadwayError, InvalidRequest, RayTaskError
from headway.runtime import api
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend

DEFAULT_APP = "default"


def begin_deploy(
    root: object, name: str, route_prefix: str | EllipsisType | None
) -> tuple[Handle, ObjectRef]:
    """Give the ref to `finish`. An ellipsis leaves the prefix to the root deployment."""
    if ThisProcess.is_importing:
        raise RuntimeError(
            "a replica imports the module that defines it, so serve.run there must stand under "
            '`if __name__ == "__main__":`'
        )
    check_option("name", name)
    app, handle = build(root, name, to_run=True)
    backend = current_backend()
    if route_prefix is not ...:
        if route_prefix is not None:
            check_option("route_prefix", route_prefix)
        entrypoint = replace(app.entrypoint, route_prefix=route_prefix)
        app = replace(app, entrypoint=entrypoint, requires_prefix=True)
    app = replace(app, environment=backend.environment())
    return handle, control(ensure_controller(), "deploy", app)


def ensure_controller() -> ObjectRef:
    if not find_actor(CONTROLLER):  # it starts every program's replicas
        current_backend().run_without_runtime_env(_start_controller)
    return _controller()


def _start_controller() -> None:
    if current_backend().is_cluster:  # its code must arrive before this program ends
        result(control(_controller(), "table", 0))


def _controller() -> ObjectRef:
    from headway.deployments.control.controller import Controller  # it needs asyncio

    return shared_actor(Controller, CONTROLLER, "head")


def result(answer: ObjectRef) -> Any:
    """Of a control call. An error that was raised on purpose comes without its traceback."""
    try:
        return api.get(answer)
    except RayTaskError as error:
        raise error.cause if isinstance(error.cause, HeadwayError) else error from None


def finish(change: ObjectRef) -> None:
    """Waits for the controller to make a change, after which this process's calls see it."""
    directory = current_table_cache()
    directory.apply(result(change))
    directory.connect()


def finish_all(changes: list[ObjectRef]) -> None:
    """Raises as soon as one fails."""
    while changes:
        (done,), changes = api.wait(changes)
        result(done)


def delete(name: str) -> None:
    if controller := find_actor(CONTROLLER):
        finish(control(controller, "delete", name))


def delete_all() -> None:
    if controller := find_actor(CONTROLLER):
        finish(control(controller, "delete_all"))


def status() -> dict[str, Any]:
    """The deployments and apps, as in `GET /status`."""
    return dict(current_table_cache().fetch().status)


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
        raise InvalidRequest(f"{problem} deployment {deployment_name!r}; there are {known}")
    return (targets[keys[0]].traits.handle_class or DeploymentHandle)(keys[0])
