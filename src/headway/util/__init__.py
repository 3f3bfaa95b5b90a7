"""What Ray has under `ray.util`. A module that few programs need is imported on first use."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from headway.util import scheduling_strategies
from headway.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from headway.util.runtime import get_node_ip_address, list_named_actors

if TYPE_CHECKING:
    from headway.util.actor_pool import ActorPool
    from headway.util.completion import as_completed, map_unordered
    from headway.util.serialization import (
        deregister_serializer,
        inspect_serializability,
        register_serializer,
    )

__all__ = [
    "ActorPool",
    "as_completed",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "map_unordered",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
]
_MODULE_OF = {
    "ActorPool": "actor_pool",
    "as_completed": "completion",
    "deregister_serializer": "serialization",
    "inspect_serializability": "serialization",
    "map_unordered": "completion",
    "register_serializer": "serialization",
}


def __getattr__(name: str) -> object:
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
