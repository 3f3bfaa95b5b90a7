"""The controller's calls to one replica, and what their failures mean."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast

from headway.deployments.control.system_actors import control
from headway.deployments.replica.replica import ReplicaInfo
from headway.deployments.specs import DeploymentSpec
from headway.exceptions import (
    ActorDiedError,
    DeploymentFailedError,
    HeadwayError,
    RayError,
    RayTaskError,
)
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend

logger = logging.getLogger("headway.serve")

FAILED_CHECKS = 3
"""A replica is replaced once this many health checks, or pings, in a row have failed."""
BUILT_IN_HEARTBEAT = 2, 4
"""The period and the timeout of pings to a built-in actor, in seconds. They are shorter
than for users' code, which may hold the GIL for long."""
DIED = "its process died"
CLEANUP_SECONDS = 10
"""How long a drained replica may take over its `__del__`."""


class Frozen(ActorDiedError):
    """The actor's process exists, but answers no ping."""


class Fate(NamedTuple):
    cause: str
    can_drain: bool = False


async def start(actor: ObjectRef, spec: DeploymentSpec, serial: int) -> ReplicaInfo:
    """Raises `RayError`, also if a built-in replica freezes. A user's constructor is not pinged,
    since unpickling a large value holds the GIL throughout."""
    if not spec.traits.is_built_in:
        return cast(ReplicaInfo, await control(actor, "start", spec, serial))
    await control(actor, "check_health")  # until it has a process, no ping can reach it
    pace = spec.options.health_check_period_s, spec.options.health_check_timeout_s
    call = control(actor, "start", spec, serial)
    return cast(ReplicaInfo, await unless_frozen(call, lambda: pace, lambda _: None))


async def watch(
    actor: ObjectRef, current_spec: Callable[[], DeploymentSpec], heard: Callable[[bool], None]
) -> Fate:
    """Returns when the replica must be replaced. Its options may change meanwhile."""

    def pace() -> tuple[float, float]:
        spec = current_spec()
        if spec.traits.is_built_in:
            return BUILT_IN_HEARTBEAT
        return spec.options.health_check_period_s, spec.options.health_check_timeout_s

    loss = asyncio.create_task(unless_frozen(control(actor, "watch"), pace, heard))
    illness = asyncio.create_task(_until_unwell(actor, current_spec))
    try:
        await asyncio.wait([loss, illness], return_when=asyncio.FIRST_COMPLETED)
        if loss.done():
            return Fate(str(error) if isinstance(error := loss.exception(), Frozen) else DIED)
        return Fate(f"its health check failed: {illness.result()}", can_drain=True)
    finally:
        loss.cancel()
        illness.cancel()


async def unless_frozen(
    call: ObjectRef, pace: Callable[[], tuple[float, float]], heard: Callable[[bool], None]
) -> object:
    """Awaits a call, but raises `Frozen` if its actor stops answering pings first."""
    answer = asyncio.ensure_future(call)
    silence = asyncio.create_task(_until_silent(call, pace, heard))
    try:
        await asyncio.wait([answer, silence], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise Frozen(silence.result())
        return answer.result()
    finally:
        answer.cancel()
        silence.cancel()


async def _until_silent(
    call: ObjectRef, pace: Callable[[], tuple[float, float]], heard: Callable[[bool], None]
) -> str:
    """Pings the actor of an unfinished call, and returns a cause once its process is frozen.

    `pace` gives the period and the timeout. `heard` is told whether each ping was answered. Misses
    are counted, not timed, so that a pause of the whole machine is only one.
    """
    backend, events, answered = current_backend(), asyncio.get_running_loop(), asyncio.Event()
    with backend.loop:
        backend.calls.listen(call, lambda _: events.call_soon_threadsafe(answered.set))
    misses = 0
    while misses < FAILED_CHECKS:
        period, timeout = pace()
        await asyncio.sleep(0 if misses else period)
        answered.clear()
        with backend.loop:
            backend.calls.ping(call)
        with suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), timeout)
        misses = 0 if answered.is_set() else misses + 1
        heard(not misses)
    return f"its process did not answer for {FAILED_CHECKS * timeout:g} s"


async def stop(actor: ObjectRef, spec: DeploymentSpec) -> None:
    """Lets it finish its calls and clean up. Its process is left for the caller to kill."""
    seconds = spec.options.graceful_shutdown_timeout_s
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(control(actor, "stop", seconds), seconds + CLEANUP_SECONDS)
    except RayError as error:
        logger.warning("A replica of %s did not stop cleanly: %s", spec.key.deployment, error)


def explained(error: RayError, spec: DeploymentSpec, what: str) -> Exception:
    """For whoever deployed it. `what` follows the deployment's name, as in "could not start"."""
    if cause := _own_cause(error, spec):
        return cause
    text = str(error).partition("\n")[2] if isinstance(error, RayTaskError) else error
    return DeploymentFailedError(f"{spec.key.deployment} {what}:\n{text}")


async def _until_unwell(actor: ObjectRef, current_spec: Callable[[], DeploymentSpec]) -> str:
    if not current_spec().checks_health:
        await asyncio.Event().wait()
    failures = 0
    while failures < FAILED_CHECKS:
        await asyncio.sleep(current_spec().options.health_check_period_s)
        spec = current_spec()
        try:
            check = control(actor, "check_health")
            await asyncio.wait_for(check, spec.options.health_check_timeout_s)
        except (RayError, TimeoutError) as error:
            problem = str(_own_cause(error, spec) or error) or "no answer"
            logger.warning("A replica of %s is unwell: %s", spec.key.deployment, problem)
            failures += 1
        else:
            failures = 0
    return problem.strip().rpartition("\n")[2]


def _own_cause(error: Exception, spec: DeploymentSpec) -> HeadwayError | None:
    """What a built-in deployment raises on purpose says all there is to say in one line."""
    cause = getattr(error, "cause", None)
    return cause if spec.traits.is_built_in and isinstance(cause, HeadwayError) else None
