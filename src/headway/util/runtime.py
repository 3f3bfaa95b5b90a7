"""Questions about the runtime that Ray answers under `ray.util`."""

from headway.runtime.cluster import LOOPBACK
from headway.runtime.session import current_backend, is_initialized


def get_node_ip_address() -> str:
    """The address of this process's node. Without a cluster, that is 127.0.0.1."""
    return current_backend().introspection.node_address() if is_initialized() else LOOPBACK


def list_named_actors(all_namespaces: bool = False) -> list[str] | list[dict[str, str]]:
    """The names of this namespace's living actors, or every one's `name` and `namespace`."""
    here = current_backend().introspection
    named = [actor for actor in here.actors() if actor.name and actor.state != "DEAD"]
    if all_namespaces:
        return [{"name": actor.name, "namespace": actor.namespace} for actor in named]
    return [actor.name for actor in named if actor.namespace == here.namespace()]
