"""The options of tasks, actors and methods, checked where they are given."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from os import PathLike
from typing import Any, ClassVar, Literal, Self

from headway.exceptions import InvalidRequest
from headway.runtime.assignment import Assignment, merge_runtime_envs, variables_of
from headway.runtime.placement import (
    GROUP,
    NODE_ID_LABEL,
    STRATEGIES,
    NodeAffinitySchedulingStrategy,
    PlacementGroupHandle,
    PlacementGroupSchedulingStrategy,
)
from headway.scheduling.routing.affinity import PrefixHashes
from headway.scheduling.tasks.resources import ResourceDemand
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.telemetry.tracing import propagate
from headway.urgency import Priority, Urgency, current_urgency
from headway.validation.values import (
    BOOLEAN,
    SECONDS,
    TEXT,
    OptionChecker,
    Rule,
    int_rule,
    is_a,
    number_rule,
    positive_rule,
)

_AMOUNT = number_rule("a number, 0 or more")
_AT_LEAST_ONE = int_rule("a whole number, 1 or more", 1)
_LIMIT = int_rule("a whole number, or -1 for no limit", -1)
_URGENCY_OPTIONS = {"priority", "timeout", "tenant"}
_ACCELERATOR_SHARE = 0.001
"""How much of the resource "accelerator_type:NAME" that option asks for, as in Ray."""

SchedulingStrategy = str | PlacementGroupSchedulingStrategy | NodeAffinitySchedulingStrategy


def _is_dict_of(value: Any, accepts: Callable[[Any], object]) -> bool:
    """Whether `value` maps strings to values that `accepts` passes."""
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and accepts(each) for name, each in value.items()
    )


def _is_bundle(value: Any) -> bool:
    return _is_dict_of(value, _AMOUNT.accepts) and any(value.values())


def _is_retry_exceptions(value: Any) -> bool:
    return isinstance(value, bool) or (
        isinstance(value, list | tuple)
        and all(isinstance(each, type) and issubclass(each, BaseException) for each in value)
    )


def _is_dict_of_text(value: Any) -> bool:
    return _is_dict_of(value, is_a(str))


def _has_type_of_runtime_env(value: Any) -> bool:
    return isinstance(value, Mapping) and _is_dict_of_text(variables_of(value))


def _is_runtime_env(value: Any) -> bool:
    """A variable that no process can have would fail only in the worker."""
    return _has_type_of_runtime_env(value) and all(
        name and "=" not in name and "\0" not in name + text
        for name, text in variables_of(value).items()
    )


_LABELS = Rule(_is_dict_of_text, "a dict of strings", _is_dict_of_text)


_CHECKER = OptionChecker(
    num_cpus=_AMOUNT,
    num_gpus=Rule(
        lambda n: _AMOUNT.accepts(n) and (n < 1 or n % 1 == 0),
        "a fraction or a whole number",
        is_a(Real),
    ),
    resources=Rule(
        lambda value: _is_dict_of(value, _AMOUNT.accepts) and not value.keys() & {"CPU", "GPU"},
        "a dict of names, other than CPU and GPU, to amounts",
        lambda value: _is_dict_of(value, is_a(Real)),
    ),
    memory=number_rule("a number of bytes"),
    _memory=positive_rule("a number of bytes"),
    accelerator_type=TEXT,
    labels=_LABELS,
    label_selector=_LABELS,
    enable_task_events=BOOLEAN,
    max_pending_calls=int_rule("-1, since Headway cannot limit a handle's calls", -1, -1),
    num_returns=Rule(
        lambda n: n in ("streaming", "dynamic") or (type(n) is int and n >= 0),
        '0 or more, "streaming" or "dynamic"',
        is_a(int | str),
    ),
    max_retries=_LIMIT,
    max_restarts=_LIMIT,
    max_task_retries=_LIMIT,
    retry_exceptions=Rule(
        _is_retry_exceptions,
        "True, False or a list of exception classes",
        is_a(bool | list | tuple),
    ),
    max_calls=int_rule("a whole number, or 0 for no limit", 0),
    max_concurrency=_AT_LEAST_ONE,
    concurrency_groups=Rule(
        lambda value: _is_dict_of(value, _AT_LEAST_ONE.accepts) and all(value),
        'a dict of names to limits, such as {"io": 2}',
    ),
    concurrency_group=TEXT,
    allow_out_of_order_execution=BOOLEAN,
    time_limit=positive_rule("a number of seconds above 0"),
    starvation_seconds=SECONDS,
    starvation_share=number_rule("a number from 0 to 0.5", high=0.5),
    runtime_env=Rule(
        _is_runtime_env,
        "a dict, whose env_vars maps variables' names to strings",
        _has_type_of_runtime_env,
    ),
    bundles=Rule(
        lambda value: isinstance(value, list | tuple) and all(map(_is_bundle, value)),
        'a list of dicts of resources to amounts, such as [{"CPU": 2}]',
    ),
    _system_config=Rule(
        lambda value: _is_dict_of(value, lambda each: isinstance(each, str | int | float)),
        "a dict of Ray's settings",
        is_a(Mapping),
    ),
    object_store_memory=positive_rule("a number of bytes"),
    object_spilling_directory=Rule(is_a(str | PathLike), "a folder's path", is_a(str | PathLike)),
    backend=Rule(lambda value: value in ("embedded", "ray"), '"embedded" or "ray"'),
    address=TEXT,
    name=TEXT,
    namespace=TEXT,
    lifetime=Rule(lambda value: value in ("detached", "non_detached"), '"detached"', is_a(str)),
    get_if_exists=BOOLEAN,
    scheduling_strategy=Rule(
        lambda s: (
            s in ("DEFAULT", "SPREAD") if type(s) is str else isinstance(s, SchedulingStrategy)
        ),
        '"DEFAULT", "SPREAD" or a strategy from headway.util.scheduling_strategies',
        is_a(SchedulingStrategy),
    ),
    placement_group=GROUP._replace(
        accepts=lambda group: GROUP.accepts(group) or group == "default"
    ),
    placement_group_capture_child_tasks=BOOLEAN,
    placement_group_bundle_index=int_rule("a bundle's index, or -1 for any", -1),
    strategy=Rule(lambda value: value in STRATEGIES, f"one of {', '.join(STRATEGIES)}"),
)
check_option, check_options = _CHECKER.check, _CHECKER.given


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """The settings of a whole runtime, fixed by the program that starts it. An amount left as None
    is detected from the machine."""

    num_cpus: float | None = None
    num_gpus: int | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    _memory: float | None = None
    """The bytes that the option `memory` can reserve."""
    object_store_memory: float | None = None
    object_spilling_directory: str | PathLike[str] | None = None
    _system_config: Mapping[str, Any] = field(default_factory=dict)
    starvation_seconds: float = SchedulerPolicy.starvation_seconds
    starvation_share: float = SchedulerPolicy.starvation_share

    def __post_init__(self) -> None:
        if (self.num_gpus or 0) % 1:
            raise InvalidRequest(
                f"init's num_gpus must be a whole number; got {self.num_gpus}. Tasks and actors "
                "may ask for fractions",
                "num_gpus",
            )

    @property
    def starvation(self) -> tuple[float, float]:
        return self.starvation_seconds, self.starvation_share

    def refuse_all_but(self, *allowed: str) -> None:
        """For a program that joins a running runtime, whose settings it cannot change."""
        defaults = vars(RuntimeOptions())
        for name, value in vars(self).items():
            if value != defaults[name] and name not in allowed:
                raise InvalidRequest(f"{name} cannot be set when joining a runtime", name)


@dataclass(frozen=True, kw_only=True)
class ProgramOptions:
    """The settings that each program on a runtime has for itself."""

    namespace: str | None = None
    runtime_env: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    priority: Priority | None = None
    timeout: float | None = None
    tenant: str | None = None
    name: str | None = None

    _NO_EFFECT: ClassVar[frozenset[str]] = frozenset({"_labels"})
    """Ray's options that change no result."""

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Raises `InvalidRequest`."""
        if changes and changes.keys() <= _URGENCY_OPTIONS:
            options = self._with_urgency(check_options(changes))
        else:
            options = replace(self, **self._checked(changes))
        options.urgency()  # checks the priority, timeout and tenant
        return options

    def _with_urgency(self, given: Mapping[str, Any]) -> Self:
        """Programs do this for every call, so the copy keeps what has been worked out already."""
        options = object.__new__(type(self))
        vars(options).update(vars(self), **given)
        return options

    def _checked(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        known = [option.name for option in fields(self) if option.repr]
        if changes.get("name") == "" and not isinstance(self, ActorOptions):
            changes = {**changes, "name": None}
        if not self._NO_EFFECT.isdisjoint(changes):
            changes = {name: each for name, each in changes.items() if name not in self._NO_EFFECT}
        given = check_options(changes, known)
        if len(given) < len(changes):
            given |= self._cleared((changes.keys() - given).intersection(known))
        return given

    def _cleared(self, names: set[str]) -> dict[str, Any]:
        """The new values of the options that were given as None. A method's stay as they are."""
        return {}

    def urgency(self) -> Urgency:
        """The urgency of work submitted now."""
        urgency = current_urgency()
        if self.priority is not None or self.timeout is not None or self.tenant is not None:
            urgency = urgency.override(self.priority, timeout=self.timeout, tenant=self.tenant)
        return urgency if urgency.origin is None else propagate(urgency)


@dataclass(frozen=True, kw_only=True)
class ResourceOptions(SubmitOptions):
    num_cpus: float = 0
    num_gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    memory: float = 0
    accelerator_type: str | None = None
    label_selector: Mapping[str, str] = field(default_factory=dict)
    runtime_env: Mapping[str, Any] | None = None
    scheduling_strategy: SchedulingStrategy | None = None
    placement_group: PlacementGroupHandle | Literal["default"] | None = "default"
    """Work with no strategy and the default group joins a parent's group that captures it."""
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None
    enable_task_events: bool = True
    """Whether `util.state` lists the task."""

    def _cleared(self, names: set[str]) -> dict[str, Any]:
        """As in Ray, None undoes what the decorator set. The parts of urgency stay as they are."""
        defaults = vars(type(self)()) | {"placement_group": None}
        if isinstance(getattr(self, "num_returns", None), str):
            defaults["num_returns"] = "streaming"  # a generator's default
        return {name: defaults[name] for name in names - _URGENCY_OPTIONS}

    def _with_urgency(self, given: Mapping[str, Any]) -> Self:
        with suppress(InvalidRequest):  # a submission raises it again
            _ = self.assignment
        return super()._with_urgency(given)

    def under(self, parent: Assignment) -> Self:
        """These options, with what they inherit from the task or actor that submits the work."""
        changes: dict[str, Any] = {}
        if parent.variables:
            inherited = {"env_vars": dict(parent.variables)}
            changes["runtime_env"] = merge_runtime_envs(inherited, self.runtime_env)
        own = self._placement
        if parent.captures_children and own.placement_group_capture_child_tasks is not False:
            is_unplaced = self.scheduling_strategy is None and self.placement_group == "default"
            if group := parent.group if is_unplaced else own.placement_group:
                index = own.placement_group_bundle_index
                strategy = PlacementGroupSchedulingStrategy(group, index, True)
                changes |= {"scheduling_strategy": strategy, "placement_group": None}
                changes["placement_group_bundle_index"] = -1
        return replace(self, **changes)

    @cached_property
    def assignment(self) -> bytes:
        """The packed `Assignment`."""
        strategy, selector = self.scheduling_strategy, dict(self.label_selector)
        if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
            selector[NODE_ID_LABEL] = str(strategy.node_id)
        return Assignment(
            self.demand.amounts(),
            self._threads(),
            tuple(sorted(variables_of(self.runtime_env).items())),
            self.group,
            bool(self.group and self._placement.placement_group_capture_child_tasks),
            selector,
            self.enable_task_events,
        ).pack()

    def _threads(self) -> int | None:
        return max(1, int(self.num_cpus))

    @cached_property
    def group(self) -> PlacementGroupHandle | None:
        return self._placement.placement_group

    @cached_property
    def _placement(self) -> PlacementGroupSchedulingStrategy:
        """Ray takes a group as `scheduling_strategy`, or as the older `placement_group`."""
        strategy = self.scheduling_strategy
        group = None if self.placement_group == "default" else self.placement_group
        older = PlacementGroupSchedulingStrategy(
            group, self.placement_group_bundle_index, self.placement_group_capture_child_tasks
        )
        if group and strategy not in (None, "DEFAULT"):
            raise InvalidRequest(
                "give placement_group or scheduling_strategy, not both", "placement_group"
            )
        return strategy if isinstance(strategy, PlacementGroupSchedulingStrategy) else older

    @cached_property
    def demand(self) -> ResourceDemand:
        """Raises `InvalidRequest` if the options are at odds with their placement group."""
        custom = {"memory": int(self.memory), **self.resources}
        if self.accelerator_type:
            custom[f"accelerator_type:{self.accelerator_type}"] = _ACCELERATOR_SHARE
        return self._placement._place(ResourceDemand.of(self.num_cpus, self.num_gpus, custom))


@dataclass(frozen=True, kw_only=True)
class TaskOptions(ResourceOptions):
    num_cpus: float = 1
    num_returns: int | Literal["streaming", "dynamic"] = 1
    max_retries: int = 3
    retry_exceptions: bool | list[type[BaseException]] = False
    max_calls: int | None = None
    """By default 1 for a task with a GPU, so that its memory is freed, and else no limit."""
    time_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class ActorOptions(ResourceOptions):
    namespace: str | None = None
    lifetime: str | None = None
    get_if_exists: bool = False
    max_concurrency: int | None = None
    concurrency_groups: Mapping[str, int] = field(default_factory=dict)
    allow_out_of_order_execution: bool | None = None
    """By default, true for an actor that is async or has several threads."""
    max_restarts: int = 0
    max_task_retries: int = 0
    max_pending_calls: int = -1
    environment: Any = field(default=None, repr=False)
    """Runs the actor in another program's `RuntimeBackend.environment()`. This option and those
    below are internal: `updated` refuses a field whose `repr` is off."""
    pinned: Literal["head", "here"] | None = field(default=None, repr=False)
    """Puts a system actor on the head node, or on its creator's node."""
    spread: tuple[str, int | None] | None = field(default=None, repr=False)
    """Names a set of actors to spread over the nodes, with the most that one node may have."""
    near: str | None = field(default=None, repr=False)
    """The node to use while it lives and has room."""
    cluster_memory: int = field(default=0, repr=False)
    """Bytes to reserve only on a cluster, where they steer the actor to a node that has them."""
    all_cores: bool = field(default=False, repr=False)
    """Leaves the actor's thread pools as large as the machine, whatever CPUs it reserves."""

    def under(self, parent: Assignment) -> Self:
        """System actors and replicas belong to no task, so they inherit nothing."""
        return self if self.pinned or self.environment else super().under(parent)

    def _threads(self) -> int | None:
        return None if self.all_cores else super()._threads()

    @property
    def concurrency(self) -> dict[str, int | None]:
        return {"": self.max_concurrency, **self.concurrency_groups}


@dataclass(frozen=True, kw_only=True)
class MethodOptions(SubmitOptions):
    num_returns: int | Literal["streaming", "dynamic"] = 1
    max_task_retries: int = 0
    retry_exceptions: bool | list[type[BaseException]] = False
    concurrency_group: str = ""
    in_order: bool = field(default=True, repr=False)
    """Internal: whether a call whose inputs are not ready holds back the caller's later calls."""
    prefix_hashes: PrefixHashes = field(default=(), repr=False)
    """Internal: the call's routing key, for a router that prefers the replica with its prefix."""

    _NO_EFFECT = frozenset({"_labels", "enable_task_events"})


def retried_classes(options: TaskOptions | MethodOptions) -> tuple[type[BaseException], ...]:
    """The exceptions after which the work runs again."""
    given = options.retry_exceptions
    return (Exception,) if given is True else tuple(given or ())
