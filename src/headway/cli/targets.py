"""Sorts a command's arguments into targets, their `key=value` arguments, and a config file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headway.exceptions import InvalidRequest

_ARGUMENT = re.compile(r"([^\W\d][\w.-]*)=(.*)", re.DOTALL)


class Target(NamedTuple):
    """A model or an app."""

    name: str
    arguments: dict[str, str]
    """For an app's builder function."""


def is_argument(word: str) -> bool:
    """A model's folder may have such a name too, as in `lr=0.1/final`."""
    is_path = os.path.exists(word)  # noqa: PTH110 - pathlib raises on a long value
    return bool(_ARGUMENT.fullmatch(word)) and not is_path


def parse_targets(words: Sequence[str]) -> tuple[list[Target], Path | None]:
    """Each `key=value` goes to the app before it. A target that is repeated counts once."""
    from headway.deployments.graph.importing import names_app

    targets: list[Target] = []
    for word in words:
        if not is_argument(word):
            targets.append(Target(word, {}))
            continue
        key, _, value = word.partition("=")
        if not (targets and names_app(targets[-1].name)):
            raise InvalidRequest(f"{key}=... must follow the module:builder that it is for")
        if key in targets[-1].arguments:
            raise InvalidRequest(f"{key}=... is given twice for {targets[-1].name}")
        targets[-1].arguments[key] = value
    targets = [each for index, each in enumerate(targets) if each not in targets[:index]]
    files = [each for each in targets if each.name.lower().endswith((".yaml", ".yml"))]
    if len(files) > 1:
        raise InvalidRequest(f"give one config file; got {files[0].name} and {files[1].name}")
    return [each for each in targets if each not in files], Path(files[0].name) if files else None
