"""Placement groups, nodes' labels and the strategies that choose among them, as options and
backends see them. `headway.util` is their public face."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from headway.exceptions import InvalidRequest, RayError
from headway.runtime.ids import PlacementGroupID
from headway.scheduling.tasks.resources import BundleRef, ResourceDemand, ResourcePool
from headway.validation.values import BOOLEAN, Rule, int_rule, is_a

if TYPE_CHECKING:
    from headway.runtime.refs import ObjectRef

STRATEGIES = "PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"
BundleSpecs = list[dict[str, float]]
NODE_ID_LABEL = "ray.io/node-id"
"""Every node has this label."""

_CONDITION = re.compile(r"(!?)(?:in\((.*)\)|(.*))", re.DOTALL)


class PlacementGroupSpec(NamedTuple):
    bundles: BundleSpecs
    strategy: str
    name: str
    detached: bool


@dataclass(frozen=True)
class PlacementGroupHandle:
    """The data of the public `PlacementGroup`, whose methods need a running backend."""

    id: PlacementGroupID
    bundle_specs: BundleSpecs = field(compare=False)

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)


GROUP = Rule(is_a(PlacementGroupHandle), "a placement group", is_a(PlacementGroupHandle))
_NODE_ID = Rule(
    lambda id: isinstance(id, str) and re.fullmatch("[0-9a-f]{56}", id),
    "a NodeID of headway.nodes(), which has 56 hexadecimal digits",
    is_a(str),
)


@dataclass(frozen=True)
class PlacementGroupSchedulingStrategy:
    """Runs a task or an actor on the resources of one of a group's bundles. -1 means any.

    With `placement_group_capture_child_tasks`, the tasks and actors that it starts are in the
    group too, unless they have a `scheduling_strategy`.
    """

    placement_group: PlacementGroupHandle | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None

    def __post_init__(self) -> None:
        group, index = self.placement_group, self.placement_group_bundle_index
        if group is not None:
            GROUP.check("placement_group", group)
        last = group.bundle_count - 1 if group else -1
        allowed = f"-1, or from 0 to {last}" if group else "-1 with no group"
        int_rule(allowed, -1, last).check("placement_group_bundle_index", index)
        if (captures := self.placement_group_capture_child_tasks) is not None:
            BOOLEAN.check("placement_group_capture_child_tasks", captures)

    def _place(self, demand: ResourceDemand) -> ResourceDemand:
        """Binds a demand to the group's bundles. Raises `InvalidRequest` if it fits none."""
        if self.placement_group is None:
            return demand
        place = BundleRef(self.placement_group.id.number, self.placement_group_bundle_index)
        bundles = place.among(self.placement_group.bundle_specs)
        if not any(ResourcePool(ResourceDemand.named(each)).could_fit(demand) for each in bundles):
            raise InvalidRequest(
                f"{demand.amounts()} does not fit in any of the bundles {bundles!r:.200}; "
                "ask for less, or make a larger placement group",
                "placement_group",
            )
        return demand._replace(place=place)


@dataclass(frozen=True)
class NodeAffinitySchedulingStrategy:
    """Runs a task or an actor on one node, and waits while that node is busy.

    If the node is gone or too small, the work fails, or with `soft` runs on another node.
    """

    node_id: str
    soft: bool

    def __post_init__(self) -> None:
        _NODE_ID.check("node_id", self.node_id)


def matches_labels(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Each condition of a selector is "a", "!a", "in(a,b)" or "!in(a,b)"."""
    for key, condition in selector.items():
        parsed = _CONDITION.fullmatch(condition)
        assert parsed
        negation, choices, value = parsed.groups()
        allowed = [value] if choices is None else [each.strip() for each in choices.split(",")]
        if (labels.get(key) in allowed) == bool(negation):
            return False
    return True


def no_such_node(kind: type[RayError], name: str, selector: Mapping[str, str]) -> RayError:
    """For work whose selector matches no node of a runtime that no node will join."""
    return kind(
        f"{name} must run on a node that matches {dict(selector)}, and there is none; "
        "headway.nodes() lists the nodes' ids and labels"
    )


def group_name_taken(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"a placement group is already named {name!r}; use headway.util.get_placement_group", "name"
    )


class PlacementGroupManager(Protocol):
    """A backend's placement groups. Names belong to the program's namespace."""

    def create(self, spec: PlacementGroupSpec) -> PlacementGroupID: ...

    def ready(self, group: PlacementGroupHandle) -> "ObjectRef":
        """A ref whose value is the group, once all of its bundles are reserved."""

    def remove(self, group: PlacementGroupHandle) -> None: ...

    def find(self, name: str) -> PlacementGroupHandle | None: ...

    def table(self) -> dict[str, dict[str, Any]]:
        """Every group by id, as in Ray's `placement_group_table`, plus its `creator`."""

    def pending(self) -> list[dict[str, Any]]:
        """The groups that are waiting for resources."""
        return [
            {
                "id": id,
                "strategy": row["strategy"],
                "bundles": list(row["bundles"].values()),
                "creator": row["creator"],
            }
            for id, row in self.table().items()
            if row["state"] not in ("CREATED", "REMOVED")
        ]
