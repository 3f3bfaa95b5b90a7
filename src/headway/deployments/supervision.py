"""The controller's calls to one replica, and what their failures mean."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from headway.deployments.control import control
from headway.deployments.specs import DeploymentSpec
from headway.exceptions import DeploymentFailedError, HeadwayError, RayError, RayTaskError
from headway.runtime.refs import ObjectRef

logger = logging.getLogger("headway.serve")

FAILED_CHECKS = 3
"""A replica is unwell once this many health checks in a row have failed."""
CLEANUP_SECONDS = 10
"""How long a drained replica may take over its `__del__`."""


async def watch(
    actor: ObjectRef, current_spec: Callable[[], DeploymentSpec]
) -> Literal["dead", "unwell"]:
    """Returns when the replica must be replaced. Its options may change meanwhile."""
    death, failures = asyncio.ensure_future(control(actor, "watch")), 0
    try:
        while failures < FAILED_CHECKS:
            spec = current_spec()
            period = spec.options.health_check_period_s if spec.checks_health else None
            await asyncio.wait([death], timeout=period)
            if death.done():
                death.exception()  # or asyncio would log it
                name = current_spec().key.deployment
                logger.warning("A replica of %s has died, and is being replaced", name)
                return "dead"
            failures = 0 if await _is_well(actor, spec) else failures + 1
        return "unwell"
    finally:
        death.cancel()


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


async def _is_well(actor: ObjectRef, spec: DeploymentSpec) -> bool:
    try:
        await asyncio.wait_for(control(actor, "check_health"), spec.options.health_check_timeout_s)
    except (RayError, TimeoutError) as error:
        problem = str(_own_cause(error, spec) or error) or "no answer"
        logger.warning("A replica of %s is unwell: %s", spec.key.deployment, problem)
        return False
    return True


def _own_cause(error: Exception, spec: DeploymentSpec) -> HeadwayError | None:
    """What a built-in deployment raises on purpose says all there is to say in one line."""
    cause = getattr(error, "cause", None)
    is_built_in = spec.is_model or spec.options.stage
    return cause if is_built_in and isinstance(cause, HeadwayError) else None
