"""Lists what users may rely on. To renew that: python -m tests.surface > tests/surface.txt"""

import dataclasses
import enum
import inspect
import pkgutil
import re
from importlib import import_module
from unittest.mock import MagicMock

import typer
from starlette.routing import Mount, Route

from headway import cli
from headway.server.app import create_app
from headway.server.middleware.auth import access_to

MODULES = """
    headway headway.actor headway.cluster_utils headway.dag headway.exceptions headway.job_config
    headway.llm headway.runtime_context headway.runtime_env headway.serve headway.serve.config
    headway.serve.context headway.serve.exceptions headway.serve.handle headway.serve.metrics
    headway.serve.schema headway.testing headway.util headway.util.accelerators
    headway.util.metrics headway.util.queue headway.util.scheduling_strategies headway.util.state
""".split()  # noqa: SIM905

RETURNED = [
    "headway.runtime.api.remote:RemoteFunction",
    "headway.util.placement_group:PlacementGroup",
    "headway.deployments.graph.execution:GraphHandle",
    "headway.llm.engine:Engine",
    "headway.llm.outputs:Logprob",
]
"""Users are handed these, and do not import them."""

BUILT_BY_USERS = {
    *("AutoscalingConfig", "Cluster", "InputNode", "LLM", "PlacementGroupSchedulingStrategy"),
    *("SamplingParams", "StructuredOutputsParams", "Urgency", "ActorPool", "Queue", "JobConfig"),
    *("Counter", "Gauge", "Histogram", "MultiOutputNode", "NodeAffinitySchedulingStrategy"),
}
"""The other classes' constructors are private."""

OPTIONS = {
    "init": ["headway.runtime.options:RuntimeOptions", "headway.runtime.options:ProgramOptions"],
    "tasks": ["headway.runtime.options:TaskOptions"],
    "actors": ["headway.runtime.options:ActorOptions"],
    "actors' methods": ["headway.runtime.options:MethodOptions"],
    "deployments": ["headway.deployments.options:DeploymentOptions"],
    "LLM": ["headway.engine.options:EngineOptions"],
}
"""What `**options` may hold."""

PROTOCOLS = {f"__{name}__" for name in ("aiter", "await", "enter", "getitem", "iter")}


def listing():
    sections = {name: module_lines(import_module(name)) for name in MODULES}
    returned = map(pkgutil.resolve_name, RETURNED)
    sections["Returned objects"] = [line for c in returned for line in class_lines(c.__name__, c)]
    for title, classes in OPTIONS.items():
        sections[f"Options of {title}"] = [
            line for each in classes for line in field_lines(pkgutil.resolve_name(each))
        ]
    sections["Commands"] = command_lines("headway", typer.main.get_command(cli.app))
    sections["Routes, and the key that each needs"] = sorted(route_lines())
    return "\n".join(
        f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items()
    )


def module_lines(module):
    public = [name for name in vars(module) if not name.startswith("_")]
    for name in sorted(getattr(module, "__all__", public)):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from class_lines(name, value)
        elif inspect.ismodule(value):
            yield f"module {name}"
        else:
            yield name + signature(value) if callable(value) else name


def class_lines(name, cls):
    if issubclass(cls, Exception):
        bases = cls.__bases__ if name == cls.__name__ else [cls]
        yield f"class {name}: {', '.join(base.__name__ for base in bases)}"
    elif name in BUILT_BY_USERS and not dataclasses.is_dataclass(cls):
        yield f"class {name}{signature(cls)}"
    else:
        yield f"class {name}"
    yield from (f"    {line}" for line in member_lines(cls))


def member_lines(cls):
    if issubclass(cls, enum.Enum):
        yield from cls.__members__
        return
    fields = {}
    if dataclasses.is_dataclass(cls):
        fields = {field.name for field in dataclasses.fields(cls)}
        yield from (line for line in field_lines(cls) if not line.startswith("_"))
    members = {}
    for each in [cls] if issubclass(cls, Exception) else cls.__mro__[::-1]:
        if each.__module__.startswith("headway"):
            assigned = re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(each))
            members |= dict.fromkeys([*assigned, *inspect.get_annotations(each)]) | dict(vars(each))
    for name, value in sorted(members.items()):
        if name not in fields and (name in PROTOCOLS or not name.startswith("_")):
            yield name + signature(value) if inspect.isfunction(value) else name


def field_lines(cls):
    """A field that the repr leaves out is for Headway's own use."""
    for field in dataclasses.fields(cls):
        if field.repr:
            has_default = field.default is not dataclasses.MISSING
            yield f"{field.name}={field.default!r}" if has_default else field.name


def signature(function):
    """Without types, whose spelling depends on Python's version."""
    parameters = [
        each.replace(annotation=each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if name != "self" and not (name.startswith("_") and each.default is not each.empty)
    ]
    return str(inspect.Signature(parameters))


def command_lines(name, command):
    yield name
    for each in command.params:
        default = "" if each.default is None else f"={each.default}"
        yield f"    {', '.join([*each.opts, *each.secondary_opts])}{default}"
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{name} {word}", subcommand)


def route_lines():
    for route in create_app(MagicMock(), MagicMock()).routes:
        if isinstance(route, Route | Mount):
            methods = ", ".join(sorted(getattr(route, "methods", {"GET"}) - {"HEAD"}))
            yield f"{route.path_format} {methods}: {access_to(route.path_format).name.lower()}"


if __name__ == "__main__":
    print(listing(), end="")
