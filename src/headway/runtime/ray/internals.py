"""What a program needs from Ray that has no public call. A new Ray may break any of it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import ray
from ray._common.usage.usage_lib import get_cluster_metadata
from ray._private import ray_constants, services, state, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.serialization import SerializationContext
from ray._raylet import AuthenticationTokenLoader, GcsClient
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus

from headway.exceptions import RaySystemError
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand

T = TypeVar("T")

_TIMEOUT_SECONDS = 5
_FIXED_NODE_TYPE = re.compile("node_[0-9a-f]{56}")
_MADE_UP = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$|^node:__internal_implicit")


class Member(NamedTuple):
    """A node that is in the cluster, or has been."""

    id: str
    address: str
    hostname: str
    is_head: bool
    resources: dict[str, float]
    joined: int
    left: int | None
    """Both in milliseconds since 1970."""


class Load(NamedTuple):
    total: dict[str, dict[str, float]]
    available: dict[str, dict[str, float]]
    """Both by the ids of the living nodes."""
    pending: Bundles
    """What waits in Ray's own scheduler."""
    refused: Bundles
    """The last request that the autoscaler saw, if no cluster that it may build would fit it."""


class Head:
    """The control store of a cluster: by default, the one that this process has joined."""

    def __init__(self, address: str | None = None) -> None:
        self._client = GcsClient(address) if address else worker.global_worker.gcs_client

    def check_versions(self) -> None:
        if versions := get_cluster_metadata(self._client):
            utils.check_version_info(versions, "this machine")

    def members(self) -> list[Member]:
        return [
            Member(
                id.hex(),
                node.node_manager_address,
                node.node_manager_hostname,
                node.is_head_node,
                dict(node.resources_total),
                node.start_time_ms,
                None if node.state == node.ALIVE else node.end_time_ms,
            )
            for id, node in self._client.get_all_node_info(timeout=_TIMEOUT_SECONDS).items()
        ]

    def load(self) -> Load:
        reply = self._status()
        resources, scaling = reply.cluster_resource_state, reply.autoscaling_state
        nodes = [node for node in resources.node_states if node.status != NodeStatus.DEAD]
        refusals = scaling.infeasible_cluster_resource_constraints
        return Load(
            {node.node_id.hex(): dict(node.total_resources) for node in nodes},
            {node.node_id.hex(): dict(node.available_resources) for node in nodes},
            _counted(resources.pending_resource_requests),
            _counted(each for refusal in refusals for each in refusal.resource_requests),
        )

    def has_autoscaler(self) -> bool:
        """Ray runs a monitor either way, so this goes by whether a provider made the nodes."""
        if is_autoscaler_v2(fetch_from_server=True):
            return any(n.instance_id for n in self._status().cluster_resource_state.node_states)
        status = json.loads(self.read(ray_constants.DEBUG_AUTOSCALING_STATUS.encode()) or "{}")
        kinds = status.get("autoscaler_report", {}).get("active_nodes", {})
        return not all(map(_FIXED_NODE_TYPE.fullmatch, kinds))

    def read(self, key: bytes) -> bytes | None:
        value: bytes | None = self._client.internal_kv_get(key, timeout=_TIMEOUT_SECONDS)
        return value

    def write(self, key: bytes, value: bytes) -> None:
        self._client.internal_kv_put(key, value, True, timeout=_TIMEOUT_SECONDS)

    def _status(self) -> Any:
        reply = self._client.get_cluster_status(timeout_s=_TIMEOUT_SECONDS)
        return GetClusterStatusReply.FromString(reply)


def system_config() -> dict[str, Any]:
    return dict(state.state.get_system_config())


def load_token() -> None:
    """Afresh, since Ray remembers what it found first. Raises `AuthenticationError`."""
    AuthenticationTokenLoader.instance().reset_cache()
    ensure_token_if_auth_enabled(create_token_if_missing=False)


def disconnect() -> None:
    """`ray.shutdown`, during which an awaited result that arrives becomes an error unread.

    A wait cannot be withdrawn, and Ray would log a traceback for each result that holds a ref.
    """

    def refuse(_: object, results: list[object], *__: object) -> list[Exception]:
        return [ray.exceptions.RaySystemError("this process has disconnected") for _ in results]

    read = SerializationContext.deserialize_objects
    with worker.global_worker.function_actor_manager.lock:  # which Ray holds while it reads one
        SerializationContext.deserialize_objects = refuse  # type: ignore[method-assign, assignment]
    try:
        ray.shutdown()
    finally:
        SerializationContext.deserialize_objects = read  # type: ignore[method-assign]


def in_client_mode() -> bool:
    return bool(ray.util.client.ray.is_connected())


def on_cluster(function: Callable[..., T], *arguments: object) -> T:
    """Calls a function that needs the head, which a `ray://` client cannot reach itself."""
    try:
        if in_client_mode():
            return cast(T, ray.get(ray.remote(num_cpus=0)(function).remote(*arguments)))
        return function(*arguments)
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise RaySystemError(f"the cluster's head did not answer: {one_line(error)}") from None


def idle_resources() -> list[dict[str, float]]:
    """Of each node. A `ray://` client can learn only their sum."""
    if in_client_mode():
        return [ray.available_resources()]
    return list(state.available_resources_per_node().values())


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def find_address() -> str | None:
    """From RAY_ADDRESS, or of a cluster that has a node on this machine."""
    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        return None


def local_node_ids() -> set[str]:
    return set(services.find_node_ids())


@contextmanager
def on_loopback() -> Iterator[None]:
    """Or Ray would replace 127.0.0.1 with this machine's address on its network."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def _counted(requests: Iterable[Any]) -> Bundles:
    bundles = Bundles()
    for each in requests:
        bundles[ResourceDemand.named(plain(each.request.resources_bundle))] += each.count
    return bundles


def plain(amounts: Mapping[str, float]) -> dict[str, float]:
    """Without the resources that Ray makes up to carry placement groups and limits for a node."""
    return {name: amount for name, amount in amounts.items() if not _MADE_UP.search(name)}
