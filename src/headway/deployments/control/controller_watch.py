"""A server's watch on the controller, which watches everything else."""

import asyncio
import logging
import sys

from headway.deployments.control.supervision import BUILT_IN_HEARTBEAT, Frozen, unless_frozen
from headway.deployments.control.system_actors import control
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import ActorDiedError, RayError, RaySystemError

logger = logging.getLogger("headway.serve")


async def watch_controller(directory: RoutingTableCache) -> str:
    """Has a frozen controller restarted. Returns why, if it is lost for good."""

    cause = "it is dead"

    def heard(is_answering: bool) -> None:
        directory.set_problem(None if is_answering else "the controller does not answer")

    while controller := directory.controller:
        # No table is ever this new, so the call stays open to carry the pings.
        call = control(controller, "table", sys.maxsize)
        try:
            await unless_frozen(call, lambda: BUILT_IN_HEARTBEAT, heard)
        except Frozen as error:
            logger.warning("The controller is being killed: %s", error)
            await asyncio.to_thread(directory.backend.kill, controller, no_restart=False)
        except (ActorDiedError, RaySystemError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            break
        except RayError:
            pass  # it has been restarted
    directory.set_problem(problem := f"the controller is lost: {cause}")
    return problem
