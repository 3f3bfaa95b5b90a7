"""Collects the timelines of all the devices that replicas run on."""

import asyncio
from contextlib import suppress

from headway.deployments.control.system_actors import control
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import RoutingTable
from headway.device.timeline import Timeline, read_timelines
from headway.exceptions import RayError
from headway.runtime.refs import ObjectRef

ANSWER_SECONDS = 1.0


async def gather_timelines(directory: RoutingTableCache, seconds: float) -> list[Timeline]:
    """On a cluster it asks one replica on each node, and leaves out those that are slow."""
    if not directory.backend.is_cluster:
        return read_timelines(directory.backend.scratch, seconds)
    answers = await asyncio.gather(*(_ask(each, seconds) for each in _envoys(directory.table)))
    # Nodes that share a machine share its devices.
    return list({(each.host, each.path): each for answer in answers for each in answer}.values())


def _envoys(table: RoutingTable) -> list[ObjectRef]:
    """A model's replica where there is one, since users' code may block its event loop."""
    targets = sorted(table.targets.values(), key=lambda each: each.is_model or bool(each.stage))
    by_node = {each.nodes[n]: actor for each in targets for n, actor in each.replicas.items()}
    return list(by_node.values())


async def _ask(replica: ObjectRef, seconds: float) -> list[Timeline]:
    timelines: list[Timeline] = []
    with suppress(RayError, TimeoutError):
        timelines = await asyncio.wait_for(control(replica, "timelines", seconds), ANSWER_SECONDS)
    return timelines
