"""A checkpoint's JSON files, read into checked types."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from headway.checkpoints.source import damaged
from headway.exceptions import CheckpointError


class Document(BaseModel):
    """The fields of a JSON object that matter here. The rest are passed over."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


DocumentT = TypeVar("DocumentT", bound=Document)


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"not JSON: {error}") from error


def read_object(path: Path | None) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as an empty one."""
    if path is None:
        return {}
    content = read_json(path)
    if not isinstance(content, dict):
        raise damaged(path, "not a JSON object")
    return content


def parse(kind: type[DocumentT], fields: object, where: str) -> DocumentT:
    """Checks `fields`, which came from the file or part of one that `where` names."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        name = fault["loc"][0] if fault["loc"] else "the value"
        if fault["type"] == "missing":
            raise CheckpointError(f"{where} lacks {name}; add it") from None
        raise CheckpointError(
            f"{name} in {where} is {fault['input']!r:.60} ({fault['msg']}); correct it"
        ) from None


def unsupported(what: str, way_out: str) -> CheckpointError:
    return CheckpointError(f"{what} is not supported; {way_out}")


class NotBuiltIn(CheckpointError):
    """Headway's own backends lack `what`, but transformers may have it."""

    what = ""


def not_built_in(what: str, way_out: str) -> NotBuiltIn:
    error = NotBuiltIn(*unsupported(what, way_out).args)
    error.what = what
    return error


def refuse_options(fields: Mapping[str, Any], neutral_values: Mapping[str, object]) -> None:
    """Refuses options that are not implemented, unless each has the value that changes nothing."""
    for option, neutral in neutral_values.items():
        if fields.get(option) not in (None, neutral):
            raise unsupported(f"{option}={fields[option]!r:.60}", "choose a model without it")
