"""Starts, watches and stops one replica for the controller, and watches the controller for servers.

Pings find a frozen process: the runtime's own thread answers them, even while a method blocks the
actor's event loop. Health checks run the deployment's own `check_health`.
"""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from headway.deployments.control.protocol import ControllerProtocol
from headway.deployments.control.system_actors import ControlRef, call_control
from headway.deployments.replica.replica import Replica, ReplicaInfo
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentSpec
from headway.exceptions import (
    ActorDiedError,
    DeploymentFailedError,
    HeadwayError,
    RayError,
    RaySystemError,
    RayTaskError,
)
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend

logger = logging.getLogger("headway.serve")

T = TypeVar("T")
Heartbeat = tuple[float, float]
"""The period of pings and their timeout, in seconds."""

FAILED_CHECKS = 3
"""A replica is replaced once this many health checks, or pings, in a row have failed."""
BUILT_IN_HEARTBEAT = 2, 4
"""Quicker than the default for users' code, which may hold the GIL for long."""
DIED = "its process died"
CLEANUP_SECONDS = 10
"""How long a drained replica may take over its `__del__`."""


class ActorFrozenError(ActorDiedError):
    """The actor's process exists, but answers no ping."""


class ReplicaFailure(NamedTuple):
    cause: str
    can_drain: bool = False


async def start_replica(
    actor: ObjectRef, spec: DeploymentSpec, serial: int, rank: int
) -> ReplicaInfo:
    """Raises `RayError`, also if a built-in replica freezes. A user's constructor is not pinged,
    since unpickling a large value holds the GIL throughout."""
    if not spec.traits.is_built_in:
        return await call_control(actor, Replica.start, spec, serial, rank)
    await call_control(actor, Replica.check_health)  # no ping can reach it until it has a process
    call = call_control(actor, Replica.start, spec, serial, rank)
    return await _unless_frozen(call, lambda: _configured_heartbeat(spec), lambda _: None)


async def watch_replica(
    actor: ObjectRef, current_spec: Callable[[], DeploymentSpec], on_ping: Callable[[bool], None]
) -> ReplicaFailure:
    """Returns when the replica must be replaced. Its options may change meanwhile."""

    def heartbeat() -> Heartbeat:
        spec = current_spec()
        return BUILT_IN_HEARTBEAT if spec.traits.is_built_in else _configured_heartbeat(spec)

    call = call_control(actor, Replica.watch)
    lost = asyncio.create_task(_unless_frozen(call, heartbeat, on_ping))
    unhealthy = asyncio.create_task(_until_unhealthy(actor, current_spec))
    try:
        await asyncio.wait([lost, unhealthy], return_when=asyncio.FIRST_COMPLETED)
        if lost.done():
            error = lost.exception()
            return ReplicaFailure(str(error) if isinstance(error, ActorFrozenError) else DIED)
        return ReplicaFailure(f"its health check failed: {unhealthy.result()}", can_drain=True)
    finally:
        lost.cancel()
        unhealthy.cancel()


async def stop_replica(actor: ObjectRef, spec: DeploymentSpec) -> None:
    """Lets the replica finish its calls and clean up. The caller must then kill its process."""
    seconds = spec.options.graceful_shutdown_timeout_s
    try:
        with suppress(TimeoutError):
            stopping = call_control(actor, Replica.stop, seconds)
            await asyncio.wait_for(stopping, seconds + CLEANUP_SECONDS)
    except RayError as error:
        logger.warning("A replica of %s did not stop cleanly: %s", spec.key.deployment, error)


async def watch_controller(table_cache: RoutingTableCache) -> str:
    """Restarts the controller whenever it freezes. Returns the cause once it is lost for good."""

    def on_ping(is_answering: bool) -> None:
        table_cache.set_problem(None if is_answering else "the controller does not answer")

    cause = "it is dead"
    while controller := table_cache.controller:
        # No table is ever this new, so the call stays open to carry the pings.
        call = call_control(controller, ControllerProtocol.poll_table, sys.maxsize)
        try:
            await _unless_frozen(call, lambda: BUILT_IN_HEARTBEAT, on_ping)
        except ActorFrozenError as error:
            logger.warning("The controller is being killed: %s", error)
            await asyncio.to_thread(table_cache.backend.kill, controller, no_restart=False)
        except (ActorDiedError, RaySystemError) as error:
            cause = last_line(error)
            break
        except RayError:
            pass  # the controller has been restarted
    table_cache.set_problem(problem := f"the controller is lost: {cause}")
    return problem


def deployment_error(error: RayError, spec: DeploymentSpec, what: str) -> Exception:
    """The error for `serve.run` to raise. `what` follows the name, as in "could not start"."""
    text = str(error).partition("\n")[2] if isinstance(error, RayTaskError) else error
    message = f"{spec.key.deployment} {what}:\n{text}"
    return _built_in_cause(error, spec) or DeploymentFailedError(message)


def last_line(error: Exception | str) -> str:
    """An error's message, without the remote traceback before it."""
    return str(error).strip().rpartition("\n")[2]


async def _unless_frozen(
    call: ControlRef[T], heartbeat: Callable[[], Heartbeat], on_ping: Callable[[bool], None]
) -> T:
    """Awaits a call, but raises `ActorFrozenError` if its actor stops answering pings first."""
    answer = asyncio.ensure_future(call)
    frozen = asyncio.create_task(_until_frozen(call, heartbeat, on_ping))
    try:
        await asyncio.wait([answer, frozen], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ActorFrozenError(frozen.result())
        return answer.result()
    finally:
        answer.cancel()
        frozen.cancel()


async def _until_frozen(
    call: ObjectRef, heartbeat: Callable[[], Heartbeat], on_ping: Callable[[bool], None]
) -> str:
    """Pings the actor of an unfinished call, and returns a cause once its process is frozen.

    `on_ping` is told whether each ping was answered. Misses are counted rather than timed, so that
    a pause of the whole machine counts as only one.
    """
    backend, loop, answered = current_backend(), asyncio.get_running_loop(), asyncio.Event()
    with backend.loop:
        backend.calls.listen(call, lambda _: loop.call_soon_threadsafe(answered.set))
    misses = 0
    while misses < FAILED_CHECKS:
        period, timeout = heartbeat()
        await asyncio.sleep(0 if misses else period)
        answered.clear()
        with backend.loop:
            backend.calls.ping(call)
        with suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), timeout)
        misses = 0 if answered.is_set() else misses + 1
        on_ping(not misses)
    return f"its process did not answer for {FAILED_CHECKS * timeout:g} s"


async def _until_unhealthy(actor: ObjectRef, current_spec: Callable[[], DeploymentSpec]) -> str:
    if not current_spec().checks_health:
        await asyncio.Event().wait()
    failures = 0
    while failures < FAILED_CHECKS:
        await asyncio.sleep(current_spec().options.health_check_period_s)
        spec = current_spec()
        try:
            check = call_control(actor, Replica.check_health)
            await asyncio.wait_for(check, spec.options.health_check_timeout_s)
        except (RayError, TimeoutError) as error:
            problem = str(_built_in_cause(error, spec) or error) or "no answer"
            logger.warning("A replica of %s is unwell: %s", spec.key.deployment, problem)
            failures += 1
        else:
            failures = 0
    return last_line(problem)


def _configured_heartbeat(spec: DeploymentSpec) -> Heartbeat:
    return spec.options.health_check_period_s, spec.options.health_check_timeout_s


def _built_in_cause(error: Exception, spec: DeploymentSpec) -> HeadwayError | None:
    """An error that a built-in deployment raises on purpose needs no traceback."""
    cause = getattr(error, "cause", None)
    return cause if spec.traits.is_built_in and isinstance(cause, HeadwayError) else None
