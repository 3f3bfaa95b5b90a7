"""Graphs of tasks and actors' calls, which `bind` builds and `execute` submits."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import count
from operator import attrgetter
from typing import Any, Self

from headway.runtime.api.graphs import GraphArguments, GraphNode, InputNode, pick, substitute

_serials = count()


class DAGNode(GraphNode):
    """Work that has not been submitted. Nodes among its arguments stand for their results."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], after: Sequence["DAGNode"] = ()
    ) -> None:
        """The nodes in `after` are submitted first, though they are not arguments."""
        self._serial = next(_serials)  # a node is made after all those that it needs
        self._needs = list(after)
        self._args, self._kwargs = substitute((tuple(args), dict(kwargs)), DAGNode, self._note)

    def get_args(self) -> tuple[Any, ...]:
        return tuple(self._args)

    def get_kwargs(self) -> dict[str, Any]:
        return dict(self._kwargs)

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        """Submits each node once, with the caller's urgency, and returns what this one's `remote`
        does. The arguments are the `InputNode`'s value. A bound class gets a new actor each time.
        """
        whole = args[0] if len(args) == 1 and not kwargs else GraphArguments(args, kwargs)
        return self._run(lambda path: pick(whole, path))

    def experimental_compile(self, **options: object) -> "CompiledDAG":
        """Changes no result and nothing in speed, and so neither do Ray's options."""
        return CompiledDAG(self)

    def _submit(self, results: Mapping["DAGNode", Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _note(self, node: "DAGNode") -> "DAGNode":
        self._needs.append(node)
        return node

    def _run(self, read_input: Callable[[tuple[Any, ...]], Any]) -> Any:
        nodes, unvisited = {self}, [self]
        while unvisited:  # not by recursion, since a chain may be thousands of nodes long
            found = set(unvisited.pop()._needs) - nodes
            nodes |= found
            unvisited += found
        results: dict[DAGNode, Any] = {}

        def result_of(node: GraphNode) -> Any:
            if isinstance(node, InputNode):
                return read_input(node._path)
            return results[node] if isinstance(node, DAGNode) else node

        for node in sorted(nodes, key=attrgetter("_serial")):
            args, kwargs = substitute((node._args, node._kwargs), GraphNode, result_of)
            results[node] = node._submit(results, args, kwargs)
        return results[self]


class FunctionNode(DAGNode):
    """A task, or a call to a running actor: `target` is whatever has the `remote` method."""

    def __init__(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__(args, kwargs)
        self._target = target

    def _submit(self, results: Mapping[DAGNode, Any], args: Any, kwargs: Any) -> Any:
        return self._target.remote(*args, **kwargs)


class ClassNode(FunctionNode):
    """An actor to be started. `node.method.bind(...)` makes a call to it, which runs after all
    the calls that were bound before it."""

    def __init__(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        inputs: list[InputNode] = []
        substitute((args, kwargs), InputNode, inputs.append)
        if inputs:
            raise ValueError("a graph's input cannot go to a constructor; bind it to a method")
        super().__init__(target, args, kwargs)
        self._last_call: DAGNode = self

    def __getattr__(self, name: str) -> "_BindableMethod":
        if name.startswith("_") and name != "__call__":
            raise AttributeError(name)
        if not callable(getattr(self._target._cls, name, None)):
            raise AttributeError(f"the actor class {self._target._code.name} has no method {name}")
        return _BindableMethod(self, name)


class _BindableMethod:
    def __init__(self, actor: ClassNode, name: str) -> None:
        self.actor = actor
        self.name = name
        self.changes: dict[str, Any] = {}

    def options(self, **options: Any) -> Self:
        changed = copy(self)
        changed.changes = self.changes | options
        return changed

    def bind(self, *args: Any, **kwargs: Any) -> DAGNode:
        self.actor._last_call = ClassMethodNode(self, args, kwargs)
        return self.actor._last_call


class ClassMethodNode(DAGNode):
    """A call to a `ClassNode`'s actor."""

    def __init__(self, method: _BindableMethod, args: Any, kwargs: Any) -> None:
        super().__init__(args, kwargs, after=[method.actor._last_call])
        self._method = method

    def _submit(self, results: Mapping[DAGNode, Any], args: Any, kwargs: Any) -> Any:
        method = getattr(results[self._method.actor], self._method.name)
        return method.options(**self._method.changes).remote(*args, **kwargs)


class MultiOutputNode(DAGNode):
    """Ends a graph that has several results. Its `execute` returns the list of their refs."""

    def __init__(self, args: Sequence[GraphNode]) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of nodes; got {args!r:.60}")
        super().__init__(args, {})

    def _submit(self, results: Mapping[DAGNode, Any], args: Any, kwargs: Any) -> Any:
        return list(args)


class _NthResult(DAGNode):
    def _submit(self, results: Mapping[DAGNode, Any], args: Any, kwargs: Any) -> Any:
        refs, index = args
        return refs[index]


def split_node(node: DAGNode, num_returns: int | str) -> DAGNode | list[DAGNode]:
    """A node for each result of a call that has several."""
    if isinstance(num_returns, int) and num_returns > 1:
        return [_NthResult((node, index), {}) for index in range(num_returns)]
    return node


class CompiledDAG:
    """Runs its graph as `execute` does. As in Ray, `x[0]` is now always the first argument."""

    def __init__(self, root: DAGNode) -> None:
        self._root = root

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        def read_input(path: tuple[Any, ...]) -> Any:
            if not path and (len(args) != 1 or kwargs):
                raise ValueError("the graph takes one argument, since a node uses its input whole")
            return pick(GraphArguments(args, kwargs), path or (0,))

        return self._root._run(read_input)

    async def execute_async(self, *args: Any, **kwargs: Any) -> Any:
        return self.execute(*args, **kwargs)

    def teardown(self) -> None:
        """There is nothing to free."""
