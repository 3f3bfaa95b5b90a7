"""Placement groups: bundles of resources that are reserved together, or not at all."""

from collections.abc import Mapping, Sequence
from typing import Any

from headway.exceptions import GetTimeoutError, InvalidRequest
from headway.runtime.api import get
from headway.runtime.assignment import unpack_assignment
from headway.runtime.options import check_option, check_options
from headway.runtime.placement import PlacementGroupHandle, PlacementGroupSpec
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.validation.values import SECONDS, renamed_fields


class PlacementGroup(PlacementGroupHandle):
    """A handle that can be passed to tasks and actors. Dropping it does not remove the group."""

    def ready(self) -> ObjectRef:
        """A ref to this group once it is reserved, or to `TaskPlacementGroupRemoved`."""
        return current_backend().groups.ready(self)

    def wait(self, timeout_seconds: float = 30) -> bool:
        """Returns whether the group was reserved in time."""
        SECONDS.check("timeout_seconds", timeout_seconds)
        groups = current_backend().groups
        try:
            get(groups.ready(self), timeout=timeout_seconds)
        except GetTimeoutError:  # a very short wait may end before any answer could come
            return groups.table().get(self.id, {}).get("state") == "CREATED"
        return True


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str | None = "PACK",
    name: str = "",
    lifetime: str | None = None,
    **others: object,
) -> PlacementGroup:
    """Asks for bundles such as `{"CPU": 2, "GPU": 1}`, each on one node, and returns at once.

    A group that does not fit waits. It ends with its program, unless `lifetime` is "detached".
    """
    for option, value in others.items():
        if value is not None and option != "_soft_target_node_id":  # which is only a hint
            raise InvalidRequest(f"placement_group has no option {option}", option)
    check_option("bundles", bundles)
    if not bundles:
        raise InvalidRequest("a placement group needs at least one bundle", "bundles")
    with renamed_fields({"num_gpus": "a bundle's GPU"}):
        for bundle in bundles:
            check_option("num_gpus", bundle.get("GPU", 0))
    check_option("strategy", strategy := "PACK" if strategy is None else strategy)
    if name not in ("", None):
        check_option("name", name)
    check_options({"lifetime": lifetime})
    specs = [{key: float(amount) for key, amount in each.items() if amount} for each in bundles]
    spec = PlacementGroupSpec(specs, strategy, name or "", lifetime == "detached")
    return PlacementGroup(current_backend().groups.create(spec), specs)


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Frees a group's resources. Its actors die and its tasks raise `TaskPlacementGroupRemoved`."""
    current_backend().groups.remove(_checked(placement_group))


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Finds a group of this program's namespace by its name, or raises `ValueError`."""
    check_option("name", placement_group_name)
    found = current_backend().groups.find(placement_group_name)
    if found is None:
        raise InvalidRequest(
            f"no placement group is named {placement_group_name!r} in this program's namespace",
            "name",
        )
    return PlacementGroup(found.id, found.bundle_specs)


def get_current_placement_group() -> PlacementGroup | None:
    """The group that the current task or actor is in."""
    group = unpack_assignment(current_backend().introspection.assignment).group
    return PlacementGroup(group.id, group.bundle_specs) if group else None


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """A group's `name`, `bundles`, `bundles_to_node_id`, `strategy` and `state`, or all by id."""
    table = current_backend().groups.table()
    return table if placement_group is None else table.get(_checked(placement_group).id, {})


def _checked(group: object) -> PlacementGroup:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"expected a placement group; got {group!r:.60}")
    return group
