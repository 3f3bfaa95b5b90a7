"""Ray's state API: the runtime's actors, tasks, nodes and placement groups, as they are now."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Generic, TypeVar

from headway.exceptions import InvalidRequest
from headway.runtime.assignment import unpack_assignment
from headway.runtime.backend import RuntimeBackend
from headway.runtime.cluster import HEAD_RESOURCE
from headway.runtime.ids import ActorID, TaskID
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend, is_initialized
from headway.validation.values import int_rule, refusal

__all__ = [
    "ActorState",
    "NodeState",
    "PlacementGroupState",
    "TaskState",
    "get_actor",
    "get_node",
    "get_placement_group",
    "get_task",
    "list_actors",
    "list_nodes",
    "list_placement_groups",
    "list_tasks",
    "summarize_actors",
    "summarize_tasks",
]

Filter = tuple[str, str, object]
"""A field, "=" or "!=", and a value. Values are compared as text, in any case."""

_LIMIT = int_rule("a whole number, 1 or more", 1)


@dataclass
class _State:
    """Its fields can be read as attributes or as keys. The first is its id."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def asdict(self) -> dict[str, Any]:
        return asdict(self)


S = TypeVar("S", bound=_State)


@dataclass
class ActorState(_State):
    actor_id: str
    class_name: str
    state: str
    """DEPENDENCIES_UNREADY, PENDING_CREATION, ALIVE, RESTARTING or DEAD."""
    job_id: str
    name: str
    node_id: str | None
    pid: int
    ray_namespace: str
    required_resources: dict[str, float]
    is_detached: bool
    placement_group_id: str | None
    num_restarts: int


@dataclass
class TaskState(_State):
    task_id: str
    name: str
    state: str
    """RUNNING, FINISHED, FAILED, SUBMITTED_TO_WORKER, or one that starts with PENDING."""
    job_id: str
    actor_id: str | None
    type: str
    """NORMAL_TASK or ACTOR_TASK."""
    func_or_class_name: str
    error_type: str | None
    required_resources: dict[str, float]
    placement_group_id: str | None


@dataclass
class NodeState(_State):
    node_id: str
    node_ip: str
    is_head_node: bool
    state: str
    """ALIVE or DEAD."""
    node_name: str
    resources_total: dict[str, float]
    labels: dict[str, str]


@dataclass
class PlacementGroupState(_State):
    placement_group_id: str
    name: str
    state: str
    """PENDING, CREATED, RESCHEDULING or REMOVED."""
    bundles: list[dict[str, Any]]
    """Each has its `unit_resources` and its `node_id`."""


def _actors(backend: RuntimeBackend) -> Iterable[ActorState]:
    for actor in backend.introspection.actors():
        yield ActorState(
            ActorID.of(actor.id).hex(),
            actor.class_name,
            actor.state,
            actor.job,
            actor.name,
            actor.node,
            actor.pid,
            actor.namespace,
            dict(actor.resources),
            actor.is_detached,
            actor.group,
            actor.restarts,
        )


def _tasks(backend: RuntimeBackend) -> Iterable[TaskState]:
    tasks = backend.introspection.tasks()
    actors = backend.introspection.actors() if any(task.actor for task in tasks) else ()
    prefixes: dict[int | None, str] = {actor.id: f"{actor.class_name}." for actor in actors}
    for task in tasks:
        name, given = prefixes.get(task.actor, "") + task.name, unpack_assignment(task.assignment)
        yield TaskState(
            TaskID.of(task.id).hex(),
            name,
            task.state,
            task.job,
            ActorID.of(task.actor).hex() if task.actor else None,
            "ACTOR_TASK" if task.actor else "NORMAL_TASK",
            name,
            task.error_type,
            dict(given.resources),
            given.group.id.hex() if given.group else None,
        )


def _nodes(backend: RuntimeBackend) -> Iterable[NodeState]:
    for node in backend.cluster.nodes():
        yield NodeState(
            node["NodeID"],
            node["NodeManagerAddress"],
            HEAD_RESOURCE in node["Resources"],
            "ALIVE" if node["Alive"] else "DEAD",
            node["NodeName"],
            node["Resources"],
            node["Labels"],
        )


def _groups(backend: RuntimeBackend) -> Iterable[PlacementGroupState]:
    for id, row in backend.groups.table().items():
        bundles = [
            {"unit_resources": amounts, "node_id": row["bundles_to_node_id"][index] or None}
            for index, amounts in row["bundles"].items()
        ]
        yield PlacementGroupState(str(id), row["name"], row["state"], bundles)


def _backend(address: str | None) -> RuntimeBackend:
    """Joins `address`, or the runtime that "auto" finds, if this process has none."""
    if address not in (None, "auto") and is_initialized() and address != current_backend().address:
        raise InvalidRequest(
            f"this program uses the runtime at {current_backend().address!r}, and cannot read "
            f"the state of {address!r}; leave the address out",
            "address",
        )
    return current_backend(address or "auto")


@dataclass(frozen=True)
class _Table(Generic[S]):
    kind: type[S]
    read: Callable[[RuntimeBackend], Iterable[S]]

    def list(
        self,
        address: str | None = None,
        filters: Sequence[Filter] | None = None,
        limit: int = 100,
        timeout: float = 30,
        detail: bool = False,
        raise_on_missing_output: bool = True,
    ) -> list[S]:
        """The first `limit` that pass every filter, such as `("state", "=", "ALIVE")`.

        Every field is always filled in, and the last three arguments change nothing.
        """
        _LIMIT.check("limit", limit)
        tests = [self._test(each) for each in filters or ()]
        passing = [row for row in self.read(_backend(address)) if all(test(row) for test in tests)]
        if len(passing) > limit:
            message = f"only {limit} of {len(passing)} are listed; raise limit, or add filters"
            warnings.warn(message, stacklevel=2)
        return passing[:limit]

    def get(self, id: str | ObjectRef, address: str | None = None, timeout: float = 30) -> S | None:
        """The one with this id, or None. A task's id may be given as its ref."""
        wanted, key = id.hex() if isinstance(id, ObjectRef) else id, fields(self.kind)[0].name
        return next((row for row in self.read(_backend(address)) if row[key] == wanted), None)

    def _test(self, filter: Filter) -> Callable[[S], bool]:
        if not (isinstance(filter, tuple | list) and len(filter) == 3 and filter[1] in ("=", "!=")):
            raise refusal("filters", 'be a list of (field, "=" or "!=", value)', filter)
        key, known = str(filter[0]).lower(), [each.name for each in fields(self.kind)]
        if key not in known:
            raise refusal("filters", f"name one of the fields {', '.join(known)}", filter[0])
        value, must_equal = str(filter[2]).lower(), filter[1] == "="
        return lambda row: (str(row[key]).lower() == value) == must_equal


_ACTORS, _TASKS = _Table(ActorState, _actors), _Table(TaskState, _tasks)
_NODES, _GROUPS = _Table(NodeState, _nodes), _Table(PlacementGroupState, _groups)
list_actors, get_actor = _ACTORS.list, _ACTORS.get
list_tasks, get_task = _TASKS.list, _TASKS.get
list_nodes, get_node = _NODES.list, _NODES.get
list_placement_groups, get_placement_group = _GROUPS.list, _GROUPS.get


def summarize_actors(address: str | None = None, **_: object) -> dict[str, Any]:
    """How many actors of each class are in each state, under `["cluster"]["summary"]`."""
    actors = list(_actors(_backend(address)))
    summary = _summary(actors, "class_name")
    return {"cluster": {"summary": summary, "total_actors": len(actors), "summary_by": "class"}}


def summarize_tasks(address: str | None = None, **_: object) -> dict[str, Any]:
    """How many tasks of each name are in each state, under `["cluster"]["summary"]`."""
    tasks = list(_tasks(_backend(address)))
    types = Counter(task.type for task in tasks)
    totals = {"total_tasks": types["NORMAL_TASK"], "total_actor_tasks": types["ACTOR_TASK"]}
    summary = _summary(tasks, "func_or_class_name", "type")
    return {"cluster": {"summary": summary, **totals, "summary_by": "func_name"}}


def _summary(rows: Sequence[_State], key: str, *others: str) -> dict[str, Any]:
    alike = defaultdict[str, list[_State]](list)
    for row in rows:
        alike[row[key]].append(row)
    return {
        name: {field: group[0][field] for field in (key, *others)}
        | {"state_counts": dict(Counter(row["state"] for row in group))}
        for name, group in alike.items()
    }
