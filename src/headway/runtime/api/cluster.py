"""The public functions about a runtime's nodes and its autoscaler."""

from collections.abc import Mapping, Sequence
from typing import Any

from headway.runtime.cluster import ClusterStatus, Usage
from headway.runtime.options import check_option
from headway.runtime.session import current_backend
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand
from headway.validation.values import int_rule


def nodes() -> list[dict[str, Any]]:
    """Every node that has joined, as Ray describes them: `NodeID`, `Alive`, `Resources`, ..."""
    return current_backend().cluster.nodes()


def system_config() -> dict[str, Any]:
    """The settings that the cluster was started with. Those left at Ray's defaults are absent."""
    return current_backend().cluster.system_config()


def request_resources(
    num_cpus: int | None = None, bundles: Sequence[Mapping[str, float]] | None = None
) -> None:
    """Asks the autoscaler for a cluster that could fit this much, whether it is used or not.

    The request stands, even after this program has ended, until the next one replaces it.
    """
    if num_cpus is not None:
        int_rule("a whole number, 0 or more", 0).check("num_cpus", num_cpus)
    if bundles is not None:
        check_option("bundles", bundles)
    wanted = Bundles({ResourceDemand.of(1, 0, {}): num_cpus or 0})
    current_backend().cluster.request(wanted + Bundles(map(ResourceDemand.named, bundles or ())))


def cluster_status() -> ClusterStatus:
    """What the nodes have and use, what is waiting for resources, and how the cluster has grown."""
    backend = current_backend()
    report = backend.cluster.report()
    usage: Usage = {}
    for node in report["nodes"]:
        for name, (used, total) in node["usage"].items():
            used_before, total_before = usage.get(name, (0, 0))
            usage[name] = round(used_before + used, 4), total_before + total
    return {
        "usage": usage,
        "nodes": report["nodes"],
        "pending_demand": [
            {"resources": shape.amounts(), "count": count}
            for shape, count in report["pending"].most_common()
        ],
        "resource_requests": [shape.amounts() for shape in report["requested"].elements()],
        "pending_placement_groups": backend.groups.pending(),
        "events": report["events"],
    }
