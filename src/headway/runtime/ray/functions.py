"""Ray's remote functions for Headway's tasks: one for each set of options, not for each function,
so that all share their workers."""

from collections.abc import Callable
from operator import is_
from typing import Any

import ray

from headway.runtime.options import ResourceOptions, TaskOptions
from headway.runtime.ray import running
from headway.runtime.ray.groups import ray_strategy

_MOST = 256


def ray_options(options: ResourceOptions) -> dict[str, Any]:
    return {
        "num_cpus": options.num_cpus,
        "num_gpus": options.num_gpus,
        "resources": dict(options.resources),
        "enable_task_events": False,
    } | ray_strategy(options)


class Functions:
    def __init__(self) -> None:
        self._made: dict[str, Any] = {}
        self._last: tuple[tuple[Any, ...], Any] | None = None

    def find(
        self,
        runner: Callable[..., Any],
        options: TaskOptions,
        name: str,
        max_calls: int,
        runtime_env: dict[str, Any],
    ) -> Any:
        """A run of tasks that are alike costs no lookup."""
        wanted = runner, options, name, max_calls, runtime_env
        if not (self._last and all(map(is_, wanted, self._last[0]))):
            self._last = wanted, self._make(*wanted)
        return self._last[1]

    def _make(
        self,
        runner: Callable[..., Any],
        options: TaskOptions,
        name: str,
        max_calls: int,
        runtime_env: dict[str, Any],
    ) -> Any:
        settings: dict[str, Any] = ray_options(options) | {
            "max_retries": options.max_retries,
            "max_calls": max_calls,
        }
        if runtime_env:
            settings["runtime_env"] = runtime_env
        if runner is running.run_line:
            settings["max_retries"] = 0
        if runner is running.run_apart:
            settings["num_returns"] = 2
        # Ray counts calls by function, so one with `max_calls` needs a function of its own.
        key = repr((runner.__name__, max_calls and name, settings))
        if key not in self._made:
            if len(self._made) > _MOST:
                self._made.clear()
            function = _distinct(runner, key) if max_calls else runner
            self._made[key] = ray.remote(**settings)(function)
        return self._made[key]


def _distinct(runner: Callable[..., Any], key: str) -> Callable[..., Any]:
    def run(*args: Any, _key: str = key) -> Any:
        return runner(*args)

    def stream(*args: Any, _key: str = key) -> Any:
        yield from runner(*args)

    return stream if runner is running.run_streaming else run
