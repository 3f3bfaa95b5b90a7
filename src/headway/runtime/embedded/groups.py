"""A client's side of placement groups."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from headway.runtime.core.client import CoreClient
from headway.runtime.placement import (
    PlacementGroupHandle,
    PlacementGroupID,
    PlacementGroupManager,
    PlacementGroupSpec,
    group_name_taken,
)
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.messages import pack_urgency
from headway.urgency import current_urgency


class EmbeddedGroups(PlacementGroupManager):
    def __init__(
        self, client: CoreClient, ask: Callable[..., Any], namespace: str, node: str
    ) -> None:
        self._client = client
        self._ask = ask
        self._namespace = namespace
        self._node = node

    def create(self, spec: PlacementGroupSpec) -> PlacementGroupID:
        id = PlacementGroupID(f"{self._client.objects.new_id():024x}")
        urgency = pack_urgency(replace(current_urgency(), deadline=None))
        if not self._ask("create_group", id, spec, self._namespace, urgency):
            raise group_name_taken(spec.name)
        return id

    def ready(self, group: PlacementGroupHandle) -> ObjectRef:
        packed = self._client.objects.pack(group)
        with self._client.loop:
            ref = self._client.objects.new(shared=True)
        self._ask("await_group", group.id, ref.id, packed)
        return ref

    def remove(self, group: PlacementGroupHandle) -> None:
        self._ask("remove_group", group.id)

    def find(self, name: str) -> PlacementGroupHandle | None:
        return cast(PlacementGroupHandle | None, self._ask("find_group", self._namespace, name))

    def table(self) -> dict[str, dict[str, Any]]:
        return {id: self._row(id, spec, state) for id, spec, state in self._ask("list_groups")}

    def _row(self, id: str, spec: PlacementGroupSpec, state: str) -> dict[str, Any]:
        node = self._node if state == "CREATED" else ""
        return {
            "placement_group_id": id,
            "name": spec.name,
            "bundles": dict(enumerate(map(dict, spec.bundles))),
            "bundles_to_node_id": dict.fromkeys(range(len(spec.bundles)), node),
            "strategy": spec.strategy,
            "state": state,
            "creator": None,
        }
