"""A YAML file that can say on which line each of its values stands."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.constructor import ConstructorError
from yaml.reader import ReaderError

from headway.exceptions import InvalidRequest

Step = str | int
"""A key, or an index in a list."""


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[tuple[str, str]]()
        for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
            if (key.tag, key.value) in seen:
                raise ConstructorError(None, None, f"{key.value} is given twice", key.start_mark)
            seen.add((key.tag, key.value))
        return node

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:  # as for the date 2025-13-01
            problem = f"{node.value!r:.60} is not a valid {node.tag.rpartition(':')[2]}; quote it"
            raise ConstructorError(None, None, problem, node.start_mark) from error


class YamlFile:
    def __init__(self, path: Path) -> None:
        """Raises `InvalidRequest`."""
        self._path = path
        try:
            loader = _StrictLoader(path.read_bytes())
            self._root = loader.get_single_node()
            self.data: Any = self._root and loader.construct_document(self._root)
        except OSError as error:
            raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
        except ReaderError as error:
            problem = f"{error.reason} at position {error.position}"
            raise InvalidRequest(f"{path}: {problem}; save it as UTF-8 text") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            advice = "; use spaces, not tabs" if r"'\t'" in problem else ""
            raise InvalidRequest(f"{path}, line {line}: {problem}{advice}") from None
        except RecursionError:
            raise InvalidRequest(f"{path} nests too deeply") from None

    def error(self, message: str, *steps: Step, key: str | None = None) -> InvalidRequest:
        """Names the line that `steps` lead to, or that of the nearest `key` below it."""
        line, node = 0, self._root
        for step in steps:
            if found := _children(node).get(step):
                line, node = found
        return InvalidRequest(f"{self._path}, line {(_find(node, key) or line) + 1}: {message}")

    @contextmanager
    def locating(self, *steps: Step) -> Iterator[None]:
        """Adds its line to an error about the value that `steps` lead to, or about a key in it."""
        try:
            yield
        except InvalidRequest as error:
            key = error.field and error.field.rpartition(".")[2]
            raise self.error(str(error), *steps, key=key) from None


def _children(node: Node | None) -> dict[Step, tuple[int, Node]]:
    """Each child's line, counted from 0, and its node."""
    if isinstance(node, MappingNode):
        return {str(key.value): (key.start_mark.line, value) for key, value in node.value}
    items = node.value if isinstance(node, SequenceNode) else []
    return {index: (item.start_mark.line, item) for index, item in enumerate(items)}


def _find(root: Node | None, key: str | None) -> int | None:
    waiting, seen = deque([root]), {root}  # an alias can make a cycle
    while key and waiting:
        children = _children(waiting.popleft())
        if key in children:
            return children[key][0]
        waiting += (new := [node for _, node in children.values() if node not in seen])
        seen.update(new)
    return None
