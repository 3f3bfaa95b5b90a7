"""What every graph made with `bind` has, whether of tasks or of deployments: nodes and an input."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, Self


class GraphNode:
    """The base of everything that `bind` returns."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a bound deployment or graph node must be an argument of bind, alone or in a list, "
            "tuple or dict"
        )


class InputNode(GraphNode):
    """What a graph is called with. `x[0]`, `x["key"]` and `x.key` pick from it, or from among the
    arguments if there are several."""

    def __init__(self, _path: tuple[Any, ...] = (), *, input_type: object = None) -> None:
        """`input_type` is accepted for Ray's sake, and changes nothing."""
        if not isinstance(_path, tuple):
            raise ValueError("InputNode takes no arguments; give them when you run the graph")
        self._path = _path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getitem__(self, key: int | str) -> "InputNode":
        return InputNode((*self._path, key))

    def __getattr__(self, name: str) -> "InputNode":
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a graph's input has no length yet; pick its parts with x[0], x[1]")


class GraphArguments(NamedTuple):
    """A graph's input, unless it was called with just one positional argument."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def pick(value: Any, path: tuple[Any, ...]) -> Any:
    """The part of a graph's input that an `InputNode` with this path stands for."""
    for key in path:
        if isinstance(value, GraphArguments):
            value = value.args[key] if isinstance(key, int) else value.kwargs[key]
        elif isinstance(key, int) or isinstance(value, Mapping):
            value = value[key]
        else:
            value = getattr(value, key)
    return value


def substitute(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts in which each instance of `kind` is replaced."""
    if isinstance(value, kind):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(each, kind, replacement) for each in value])
    if type(value) is dict:
        return {key: substitute(each, kind, replacement) for key, each in value.items()}
    return value
