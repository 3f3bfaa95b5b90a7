"""The options of tasks, actors and methods, checked where they are given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, Self

from headway.exceptions import InvalidRequest
from headway.runtime.placement import STRATEGIES, Group, PlacementGroupSchedulingStrategy
from headway.scheduling.routing.affinity import PrefixHashes
from headway.scheduling.tasks.resources import ResourceDemand
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.telemetry.tracing import handed_on
from headway.urgency import Priority, Urgency, current_urgency, is_finite_number


def _whole(low: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and value >= low


def _amount(value: Any) -> bool:
    return is_finite_number(value) and value >= 0


def _resources(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and name not in ("CPU", "GPU") and _amount(amount)
        for name, amount in value.items()
    )


def _exceptions(value: Any) -> bool:
    return isinstance(value, bool) or (
        isinstance(value, list | tuple)
        and all(isinstance(each, type) and issubclass(each, BaseException) for each in value)
    )


def _runtime_env(value: Any) -> bool:
    variables = value.get("env_vars", {}) if isinstance(value, Mapping) else None
    return isinstance(variables, Mapping) and all(
        isinstance(text, str) for pair in variables.items() for text in pair
    )


def _bundles(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(bundle, Mapping)
        and all(isinstance(name, str) and _amount(amount) for name, amount in bundle.items())
        and any(bundle.values())
        for bundle in value
    )


def _settings(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(setting, str | int | float)
        for name, setting in value.items()
    )


_COUNT = _whole(-1), "a whole number, or -1 for no limit"
_TEXT = (lambda value: isinstance(value, str) and bool(value)), "a non-empty string"
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "num_cpus": (_amount, "a number, 0 or more"),
    "num_gpus": (lambda n: _amount(n) and (n < 1 or n % 1 == 0), "a fraction or a whole number"),
    "resources": (_resources, "a dict of names, other than CPU and GPU, to amounts"),
    "num_returns": (lambda n: n == "streaming" or _whole(1)(n), '1 or more, or "streaming"'),
    "max_retries": _COUNT,
    "max_restarts": _COUNT,
    "max_task_retries": _COUNT,
    "retry_exceptions": (_exceptions, "True, False or a list of exception classes"),
    "max_calls": (_whole(0), "a whole number, or 0 for no limit"),
    "max_concurrency": (_whole(1), "a whole number, 1 or more"),
    "time_limit": (lambda n: _amount(n) and n > 0, "a number of seconds above 0"),
    "starvation_seconds": (_amount, "a number of seconds, 0 or more"),
    "starvation_share": (lambda n: _amount(n) and n <= 0.5, "a number from 0 to 0.5"),
    "runtime_env": (_runtime_env, "a dict, whose env_vars maps strings to strings"),
    "bundles": (_bundles, 'a list of dicts of resources to amounts, such as [{"CPU": 2}]'),
    "_system_config": (_settings, "a dict of Ray's settings"),
    "object_store_memory": (lambda n: _amount(n) and n > 0, "a number of bytes"),
    "backend": (lambda value: value in ("embedded", "ray"), '"embedded" or "ray"'),
    "address": _TEXT,
    "name": _TEXT,
    "namespace": _TEXT,
    "lifetime": (lambda value: value in ("detached", "non_detached"), '"detached"'),
    "get_if_exists": (lambda value: isinstance(value, bool), "True or False"),
    "scheduling_strategy": (
        lambda s: isinstance(s, PlacementGroupSchedulingStrategy) or s in ("DEFAULT", "SPREAD"),
        '"DEFAULT", "SPREAD" or a PlacementGroupSchedulingStrategy',
    ),
    "placement_group": (lambda value: isinstance(value, Group), "a placement group"),
    "placement_group_bundle_index": (_whole(-1), "a bundle's index, or -1 for any"),
    "strategy": (STRATEGIES.__contains__, f"one of {', '.join(STRATEGIES)}"),
    "timeout_seconds": (_amount, "a number of seconds, 0 or more"),
}


def check_option(name: str, value: object) -> None:
    if name in _RULES and not _RULES[name][0](value):
        raise InvalidRequest(f"{name} must be {_RULES[name][1]}; got {value!r:.60}", name)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """What whoever starts a runtime decides. None follows the machine."""

    num_cpus: float | None = None
    num_gpus: int | None = None
    resources: Mapping[str, float] = field(default_factory=dict)
    object_store_memory: float | None = None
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
        """For a program that joins a runtime, and so comes too late to decide."""
        defaults = vars(RuntimeOptions())
        for name, value in vars(self).items():
            if value != defaults[name] and name not in allowed:
                raise InvalidRequest(f"{name} cannot be set when joining a runtime", name)


@dataclass(frozen=True, kw_only=True)
class ProgramOptions:
    """What each program decides for itself."""

    namespace: str | None = None
    runtime_env: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    priority: Priority | None = None
    timeout: float | None = None
    tenant: str | None = None
    name: str | None = None

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """None leaves an option as it is. Raises `InvalidRequest`."""
        known = [option.name for option in fields(self) if option.repr]
        given = {name: value for name, value in changes.items() if value is not None}
        for name, value in given.items():
            if name not in known:
                raise InvalidRequest(
                    f"{name} is not an option here; the options are {', '.join(known)}", name
                )
            check_option(name, value)
        options = replace(self, **given)
        options.urgency()
        return options

    def urgency(self) -> Urgency:
        """The urgency of work submitted now."""
        urgency = current_urgency()
        if self.priority is not None or self.timeout is not None or self.tenant is not None:
            urgency = urgency.override(self.priority, timeout=self.timeout, tenant=self.tenant)
        return urgency if urgency.origin is None else handed_on(urgency)


@dataclass(frozen=True, kw_only=True)
class ResourceOptions(Options):
    num_cpus: float = 0
    num_gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    scheduling_strategy: str | PlacementGroupSchedulingStrategy = "DEFAULT"
    placement_group: Group | None = None
    placement_group_bundle_index: int = -1

    @cached_property
    def group(self) -> Group | None:
        return self._placement().placement_group

    def _placement(self) -> PlacementGroupSchedulingStrategy:
        """From either of Ray's spellings."""
        strategy, group = self.scheduling_strategy, self.placement_group
        older = PlacementGroupSchedulingStrategy(group, self.placement_group_bundle_index)
        if group and strategy != "DEFAULT":
            raise InvalidRequest(
                "give placement_group or scheduling_strategy, not both", "placement_group"
            )
        return older if isinstance(strategy, str) else strategy

    @cached_property
    def demand(self) -> ResourceDemand:
        """Raises `InvalidRequest` if the options are at odds with their placement group."""
        return self._placement()._place(
            ResourceDemand.of(self.num_cpus, self.num_gpus, self.resources)
        )


@dataclass(frozen=True, kw_only=True)
class TaskOptions(ResourceOptions):
    num_cpus: float = 1
    num_returns: int | Literal["streaming"] = 1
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
    max_restarts: int = 0
    max_task_retries: int = 0
    runtime_env: Mapping[str, Any] | None = None
    environment: Any = field(default=None, repr=False)
    """Another program's, from `Backend.environment`. Not for users."""
    pinned: Literal["head", "here"] | None = field(default=None, repr=False)
    """The node of one of the system's own actors."""
    spread: tuple[str, int | None] | None = field(default=None, repr=False)
    """Names a set of actors to spread over the nodes, with the most that one node may have."""
    near: str | None = field(default=None, repr=False)
    """The node to use while it lives and has room."""
    memory: int = field(default=0, repr=False)
    """The bytes to reserve on a cluster."""


@dataclass(frozen=True, kw_only=True)
class MethodOptions(Options):
    num_returns: int | Literal["streaming"] = 1
    max_task_retries: int = 0
    marks: PrefixHashes = field(default=(), repr=False)
    """Of the prompt in a call to a model, for its route."""
