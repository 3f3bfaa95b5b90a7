"""A server's watch on the controller, which watches everything else."""

import asyncio
import logging
import sys

from headway.deployments.control import control
from headway.deployments.directory import Directory
from headway.deployments.supervision import BUILT_IN_HEARTBEAT, until_silent
from headway.exceptions import ActorDiedError, RaySystemError

logger = logging.getLogger("headway.serve")


async def watch_controller(directory: Directory) -> str:
    """Has a frozen controller restarted. Returns why, if it is lost for good."""

    cause = "it is dead"

    def heard(is_answering: bool) -> None:
        directory.note_problem(None if is_answering else "the controller does not answer")

    while controller := directory.controller:
        # No table is ever this new, so the call stays open to carry the pings.
        call = control(controller, "table", sys.maxsize)
        ended = asyncio.ensure_future(call)
        silence = asyncio.create_task(until_silent(call, lambda: BUILT_IN_HEARTBEAT, heard))
        try:
            await asyncio.wait([ended, silence], return_when=asyncio.FIRST_COMPLETED)
            if not ended.done():
                logger.warning("The controller is being killed: %s", silence.result())
                await asyncio.to_thread(directory.backend.kill, controller, no_restart=False)
            elif isinstance(error := ended.exception(), ActorDiedError | RaySystemError):
                cause = str(error).strip().rpartition("\n")[2]
                break
        finally:
            ended.cancel()
            silence.cancel()
    directory.note_problem(problem := f"the controller is lost: {cause}")
    return problem
