"""A deployment's options, checked where they are given."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from headway.deployments.logging_config import LoggingConfig
from headway.exceptions import InvalidRequest
from headway.runtime.options import ActorOptions
from headway.scheduling.routing.scaling import AggregationFunction, AutoscalingConfig
from headway.urgency import Priority, parse_priority
from headway.validation.values import (
    SECONDS,
    TEXT,
    InvalidType,
    OptionChecker,
    Rule,
    int_rule,
    is_a,
    positive_rule,
    refusal,
)

MAX_REPLICAS = 1000
MAX_ONGOING_REQUESTS = 5
_ACTOR_OPTIONS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
    "runtime_env",
)
_NO_EFFECT = {"graceful_shutdown_wait_loop_s", "max_surge_percent", "rolling_update_percentage"}
"""Ray Serve's options that change no result."""
_AS_GIVEN = {"accelerator_type", "name", "priority", "user_config"}
"""The options in which text that looks like a number is not one."""
_CLEARED_BY_NONE = {
    "autoscaling_config",
    "logging_config",
    "max_replicas_per_node",
    "ray_actor_options",
    "user_config",
}


def _count(low: int, high: int = 10**9) -> Rule:
    return int_rule(f"a whole number from {low} to {high:,}", low, high)


def _is_prefix(text: Any) -> bool:
    is_path = isinstance(text, str) and text[:1] == "/" and (text == "/" or text[-1] != "/")
    return is_path and not {"{", "}"} & set(text)


_POSITIVE = positive_rule("a number above 0")
_CHECKER = OptionChecker(
    name=TEXT,
    route_prefix=Rule(
        _is_prefix, 'a path that starts with "/", does not end with one, and has no {wildcards}'
    ),
    device=Rule(lambda name: name in ("cpu", "cuda"), '"cpu" or "cuda"'),
    num_replicas=_count(1, MAX_REPLICAS),
    max_replicas_per_node=_count(1, 100),
    max_ongoing_requests=_count(1),
    max_queued_requests=Rule(
        lambda n: n == -1 or _count(1).accepts(n), "1 or more, or -1 for no limit"
    ),
    ray_actor_options=Rule(is_a(Mapping), "a dict", is_a(Mapping)),
    health_check_period_s=_POSITIVE,
    health_check_timeout_s=_POSITIVE,
    graceful_shutdown_timeout_s=SECONDS,
    max_constructor_retry_count=_count(1),
    min_replicas=_count(0, MAX_REPLICAS),
    max_replicas=_count(1, MAX_REPLICAS),
    initial_replicas=_count(0, MAX_REPLICAS),
    target_ongoing_requests=_POSITIVE,
    upscale_delay_s=SECONDS,
    downscale_delay_s=SECONDS,
    downscale_to_zero_delay_s=SECONDS,
    look_back_period_s=_POSITIVE,
    aggregation_function=Rule(
        lambda name: name in tuple(AggregationFunction), '"mean", "max" or "min"'
    ),
    upscaling_factor=_POSITIVE,
    downscaling_factor=_POSITIVE,
    upscale_smoothing_factor=_POSITIVE,
    downscale_smoothing_factor=_POSITIVE,
    smoothing_factor=_POSITIVE,
    metrics_interval_s=_POSITIVE,
)
check_option = _CHECKER.check


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions:
    name: str = ""
    num_replicas: int = 1
    autoscaling_config: AutoscalingConfig | None = None
    max_ongoing_requests: int | None = None
    """By default 5, or the largest batch if that is more."""
    max_queued_requests: int = -1
    max_replicas_per_node: int | None = None
    ray_actor_options: Mapping[str, Any] = field(default_factory=dict)
    user_config: Any = None
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30
    graceful_shutdown_timeout_s: float = 20
    max_constructor_retry_count: int = 20
    """How many starts may fail before `serve.run` does, if fewer than three for each replica."""
    logging_config: LoggingConfig | None = None
    priority: Priority | None = None
    """The default priority of the deployment's HTTP requests."""
    route_prefix: str | None = None
    device: str | None = None

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """None clears an option that may be absent, and leaves any other as it is.

        Raises `InvalidRequest`.
        """
        changes = dict(changes)
        scaling = changes.get("autoscaling_config")
        if changes.get("num_replicas") == "auto":
            del changes["num_replicas"]
            scaling = {"max_replicas": 100} | _as_dict(scaling or {})
        try:
            given = _checked(changes, known := [option.name for option in fields(self)])
        except InvalidRequest as error:  # an unknown keyword is a `TypeError`, as in any call
            raise error if error.field in known else InvalidType(str(error), error.field) from None
        if scaling is not None and "num_replicas" in given:
            raise InvalidRequest(
                "give num_replicas or autoscaling_config, not both", "num_replicas"
            )
        if scaling is not None or "num_replicas" in given:
            given["autoscaling_config"] = None if scaling is None else _autoscaling(scaling)
        if "priority" in given:
            parse_priority(given["priority"])
        if "logging_config" in given:
            given["logging_config"] = LoggingConfig._parse(given["logging_config"])
        cleared = {name: getattr(type(self)(), name) for name in _CLEARED_BY_NONE & changes.keys()}
        options = replace(self, **cleared | given)
        options.actor_options()  # checks `ray_actor_options`
        return options

    def actor_options(self) -> ActorOptions:
        return ActorOptions().updated(_checked(self.ray_actor_options, _ACTOR_OPTIONS))

    @property
    def initial_replicas(self) -> int:
        scaling = self.autoscaling_config
        return scaling._clamp(scaling.initial_replicas or 0) if scaling else self.num_replicas


def _checked(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    given = {k: v if k in _AS_GIVEN else as_number(v) for k, v in options.items()}
    return _CHECKER.given({k: v for k, v in given.items() if k not in _NO_EFFECT}, known)


def as_number(value: Any) -> Any:
    """Reads "2" and 2.0 as 2, as Ray Serve does, and returns what is no number unchanged."""
    if isinstance(value, str | float):
        with suppress(ValueError):
            return int(number) if (number := float(value)).is_integer() else number
    return value


def _as_dict(config: Any) -> dict[str, Any]:
    """Leaves out the defaults of an `AutoscalingConfig`, so that `num_replicas="auto"` can fill
    in its own."""
    if not isinstance(config, AutoscalingConfig | Mapping):
        raise refusal("autoscaling_config", "be a dict", config)
    if isinstance(config, Mapping):
        return dict(config)
    return dict(asdict(config).items() - asdict(AutoscalingConfig()).items())


def _autoscaling(config: object) -> AutoscalingConfig:
    known = [option.name for option in fields(AutoscalingConfig)]
    checked = AutoscalingConfig(**_checked(_as_dict(config), known))
    if checked.min_replicas > checked.max_replicas:
        rule = f"be at least min_replicas, {checked.min_replicas}"
        raise refusal("max_replicas", rule, checked.max_replicas)
    return checked
