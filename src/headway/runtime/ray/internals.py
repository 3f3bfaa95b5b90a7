"""Every use of Ray's private API. A new Ray may break any of it, so pyproject.toml bounds Ray."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import ray
from ray._common.signature import DUMMY_TYPE
from ray._common.usage.usage_lib import get_cluster_metadata
from ray._private import ray_constants, services, state, utils, worker
from ray._private.accelerators import tpu
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.serialization import SerializationContext
from ray._raylet import AuthenticationTokenLoader, Config, GcsClient
from ray.actor import ActorHandle
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus
from ray.core.generated.gcs_pb2 import ActorTableData, GcsNodeInfo
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headway.exceptions import RaySystemError
from headway.runtime.cluster import HEAD_RESOURCE
from headway.runtime.introspection import ActorReport
from headway.runtime.placement import PlacementGroupHandle
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand

P = ParamSpec("P")
T = TypeVar("T")

NAMESPACE = "headway"
"""Holds Headway's system actors, and its keys in Ray's key-value store."""
ON_HEAD = {HEAD_RESOURCE: 0.0001}
PER_NODE_RESOURCE = "node:__internal_implicit_resource_"
"""Every node has 1 of each resource whose name starts with this."""
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Passes a job's `runtime_env` on to any driver that one of its processes starts."""
KEEP_VISIBLE_GPUS_VARIABLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"

_TIMEOUT_SECONDS = 5
_CALL_OPTIONS = 1, 0, False, None, 0, b"", -1, 1, False, None, None
"""One result, and no retries, CPUs, concurrency group, stream, task events or labels."""
_FIXED_NODE_TYPE = re.compile("node_[0-9a-f]{56}")
_IN_GROUP = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$")
_MADE_UP = re.compile(f"{_IN_GROUP.pattern}|^node:__internal_implicit")
_CLASS_LABEL = "headway-class"


class NodeInfo(NamedTuple):
    """A node that is in the cluster, or has been."""

    id: str
    address: str
    hostname: str
    is_head: bool
    resources: dict[str, float]
    joined: int
    left: int | None
    """`joined` and `left` are in milliseconds since 1970."""


class ClusterLoad(NamedTuple):
    total: dict[str, dict[str, float]]
    available: dict[str, dict[str, float]]
    """`total` and `available` are keyed by the ids of the living nodes."""
    pending: Bundles
    """What waits in Ray's own scheduler."""
    refused: Bundles
    """The last request that the autoscaler saw, if no cluster that it may build would fit it."""


class ControlStore:
    """A cluster's global control store (GCS). By default, that of the cluster joined."""

    def __init__(self, address: str | None = None) -> None:
        self._client = GcsClient(address) if address else worker.global_worker.gcs_client

    def check_versions(self) -> None:
        if versions := get_cluster_metadata(self._client):
            utils.check_version_info(versions, "this machine")

    def nodes(self) -> list[NodeInfo]:
        return [
            NodeInfo(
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

    def load(self) -> ClusterLoad:
        reply = self._status()
        resources, scaling = reply.cluster_resource_state, reply.autoscaling_state
        nodes = [node for node in resources.node_states if node.status != NodeStatus.DEAD]
        refusals = scaling.infeasible_cluster_resource_constraints
        return ClusterLoad(
            {node.node_id.hex(): dict(node.total_resources) for node in nodes},
            {node.node_id.hex(): dict(node.available_resources) for node in nodes},
            _count_requests(resources.pending_resource_requests),
            _count_requests(each for refusal in refusals for each in refusal.resource_requests),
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


def _count_requests(requests: Iterable[Any]) -> Bundles:
    bundles = Bundles()
    for each in requests:
        bundles[ResourceDemand.named(user_resources(each.request.resources_bundle))] += each.count
    return bundles


def user_resources(amounts: Mapping[str, float]) -> dict[str, float]:
    """Leaves out the resources that Ray makes up for placement groups and per-node limits."""
    return {name: amount for name, amount in amounts.items() if not _MADE_UP.search(name)}


def idle_resources() -> list[dict[str, float]]:
    """What each node has free. A `ray://` client can learn only the sum."""
    if in_client_mode():
        return [ray.available_resources()]
    return list(state.available_resources_per_node().values())


def system_config() -> dict[str, Any]:
    return dict(state.state.get_system_config())


def class_label(class_name: str) -> dict[str, Any]:
    """The option that lets `actors` name an actor's class, which to Ray is only `RayActor`."""
    return {"_labels": {_CLASS_LABEL: class_name}}


def actors() -> list[ActorReport]:
    """Those that have a `class_label`. Call it through `on_cluster`."""
    rows = state.state._connect_and_get_accessor().get_actor_table(None, None)
    return [
        ActorReport(
            id=int.from_bytes(row.actor_id),
            class_name=row.labels[_CLASS_LABEL],
            state=ActorTableData.ActorState.Name(row.state),
            job=row.job_id.hex(),
            name=row.name,
            namespace=row.ray_namespace,
            node=row.node_id.hex() if row.pid else None,
            pid=row.pid,
            restarts=row.num_restarts,
            is_detached=row.is_detached,
            resources=_asked_for(row.required_resources),
            group=row.placement_group_id.hex() or None,
        )
        for row in map(ActorTableData.FromString, rows)
        if _CLASS_LABEL in row.labels
    ]


def _asked_for(required: Mapping[str, float]) -> dict[str, float]:
    """Undoes Ray's renaming of the resources of work in a placement group."""
    asked = {_IN_GROUP.sub("", name): amount for name, amount in required.items()}
    return {name: amount for name, amount in user_resources(asked).items() if name != "bundle"}


def in_client_mode() -> bool:
    return bool(ray.util.client.ray.is_connected())


def on_cluster(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a function that needs the GCS, as a task if this process is a `ray://` client."""
    try:
        if in_client_mode():
            return ray.get(ray.remote(num_cpus=0)(function).remote(*args, **kwargs))
        return function(*args, **kwargs)
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise RaySystemError(f"the cluster's head did not answer: {one_line(error)}") from None


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def kv_put(key: str | bytes, value: bytes) -> None:
    """Writes to Ray's key-value store. Unlike `ControlStore`, these three work over `ray://`."""
    internal_kv._internal_kv_put(key, value, namespace=NAMESPACE)


def kv_get(key: str | bytes) -> bytes | None:
    return cast(bytes | None, internal_kv._internal_kv_get(key, namespace=NAMESPACE))


def kv_delete(key: str | bytes) -> None:
    internal_kv._internal_kv_del(key, namespace=NAMESPACE)


def on_completed(ref: ray.ObjectRef[T], callback: Callable[[T | BaseException], None]) -> None:
    """What `ref.future()` is built on, at half the cost. It calls back on a thread of Ray's."""
    ref._on_completed(callback)


def on_ready(ref: ray.ObjectRef[Any], callback: Callable[[object], None]) -> None:
    """Calls back on a thread of Ray's once `ref` has a result, which it does not read."""
    if type(ref) is ray.ObjectRef:
        ref._on_ready(callback)
    else:  # over ray://
        callback(None)


def read_bytes(ref: ray.ObjectRef[Any]) -> bytes | None:
    """A result that is plain bytes and has arrived, without Ray's deserializer. Never blocks."""
    if type(ref) is ray.ObjectRef:
        with suppress(ray.exceptions.RayError):
            data, metadata, _ = worker.global_worker.core_worker.get_objects([ref], 0)[0]
            if metadata == ray_constants.OBJECT_METADATA_TYPE_RAW and data:
                return cast(bytes, data.to_pybytes())
    return None


def task_submitter(function: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """`function.options(**options).remote`, which works the options out once, not at each call."""
    prepared: list[Callable[..., Any]] = []

    def keep(invocation: Callable[..., Any]) -> Callable[..., Any]:
        prepared.append(invocation)
        return invocation

    def submit(*args: object) -> Any:
        if prepared:
            return prepared[0](args, {})
        function._decorator = keep
        return function.options(**options).remote(*args)

    return submit


def submit_call(actor: ActorHandle[Any], method: str, argument: object) -> ray.ObjectRef[Any]:
    """`actor.method.remote(argument)`, without the checks that take a tenth of a round trip."""
    if type(actor) is not ActorHandle:  # over ray://
        return cast("ray.ObjectRef[Any]", getattr(actor, method).remote(argument))
    refs: list[ray.ObjectRef[Any]] = worker.global_worker.core_worker.submit_actor_task(
        actor._ray_actor_language,
        actor._ray_actor_id,
        actor._ray_function_descriptor[method],
        [DUMMY_TYPE, argument],
        method,
        *_CALL_OPTIONS,
    )
    return refs[0]


def task_id(ref: ray.ObjectRef[Any]) -> str:
    return ref.task_id().hex()


def actor_id(actor: ActorHandle[Any]) -> bytes:
    return bytes(actor._actor_id.binary())


def pickle_out_of_band(value: object) -> bytes:
    """Ray keeps the objects and actors that `value` refers to until their owners exit."""
    return bytes(ray.cloudpickle.dumps(value))


def prefer_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    """That node while it lives and has room, and otherwise any other."""
    return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)


def ray_group(group: PlacementGroupHandle) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group.id)), group.bundle_specs)


def job_of_group(group_id: str) -> str:
    """A placement group's id ends with the id of the job that made it."""
    return group_id[-8:]


def load_token() -> None:
    """Reads the token again, since Ray caches the first. Raises `AuthenticationError`."""
    AuthenticationTokenLoader.instance().reset_cache()
    ensure_token_if_auth_enabled(create_token_if_missing=False)


def find_address() -> str | None:
    """The address in RAY_ADDRESS, or that of a cluster with a node on this machine."""
    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError:
        return None


def local_node_ids() -> set[str]:
    return set(services.find_node_ids())


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keeps `ray.init` from replacing 127.0.0.1 with this machine's network address."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def disconnect() -> None:
    """`ray.shutdown`, during which a watched result that arrives becomes an error, unread.

    A watch cannot be withdrawn, and Ray would log a traceback for each result that holds a ref.
    """

    def refuse(_: object, results: list[object], *__: object) -> list[Exception]:
        return [ray.exceptions.RaySystemError("this process has disconnected") for _ in results]

    read = SerializationContext.deserialize_objects
    with worker.global_worker.function_actor_manager.lock:  # Ray holds it while it reads a result
        SerializationContext.deserialize_objects = refuse  # type: ignore[method-assign, assignment]
    try:
        ray.shutdown()
    finally:
        SerializationContext.deserialize_objects = read  # type: ignore[method-assign]


class RayNode(Node):
    """Starts a node's processes, without any that would reach beyond this machine.

    It patches Ray for the whole process, so only `node_supervisor` makes one.
    """

    def __init__(self, params: Mapping[str, Any], *, is_head: bool) -> None:
        logging.getLogger("ray").setLevel(logging.ERROR)
        # Without this module, Ray runs the light agent of its plain install, which serves no HTTP.
        sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
        tpu._get_tpu_metadata = lambda key: None  # with TPUs, it would ask the cloud's metadata
        if is_head:
            ensure_token_if_auth_enabled()
        super().__init__(RayParams(**params), head=is_head, shutdown_at_exit=False)

    def start_api_server(self, **_: object) -> None:
        """Even with the dashboard off, that process asks cloud metadata addresses who hosts it."""

    def pids(self) -> dict[str, int]:
        return {name: process.pid for name, process in self.live_processes()}

    def living_nodes(self) -> set[str]:
        living = self.get_gcs_client().get_all_node_info(state_filter=GcsNodeInfo.ALIVE)
        return {id.hex() for id in living}

    def is_intact(self) -> bool:
        return bool(self.remaining_processes_alive())


def accepts_setting(name: str, value: object) -> bool:
    """Whether Ray takes this entry of `_system_config`. Ray's only check ends the process, so it
    runs in a child. A head that ended that way would be awaited for half a minute."""
    if (child := os.fork()) == 0:
        os.closerange(1, 3)
        Config.initialize(json.dumps({name: value}))
        os._exit(0)
    return not os.waitpid(child, 0)[1]
