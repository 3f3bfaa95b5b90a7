"""Checks a checkpoint's settings against pydantic models, and builds the errors for bad ones."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from headway.exceptions import CheckpointError

_ADVICE = "choose a model without it"

Size = Annotated[int, Field(gt=0, le=2**30)]
Count = Annotated[int, Field(ge=0, le=2**30)]
VocabSize = Annotated[int, Field(gt=0, le=2**22)]
LayerCount = Annotated[int, Field(gt=0, le=1024)]


class ConfigModel(BaseModel):
    """The fields of a JSON object that Headway reads. Other fields are ignored."""

    # A process uses few of the subclasses, so each builds its validator on first use.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


ConfigT = TypeVar("ConfigT", bound=ConfigModel)


def parse(kind: type[ConfigT], fields: object, where: str) -> ConfigT:
    """Checks `fields`. `where` names the file, or the part of a file, that they came from."""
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


def unsupported(what: str, advice: str = _ADVICE) -> CheckpointError:
    return CheckpointError(f"{what} is not supported; {advice}")


class NotBuiltIn(CheckpointError):
    """Headway's own backends lack `what`, so the model falls back to transformers."""

    def __init__(self, what: str, advice: str = _ADVICE) -> None:
        super().__init__(*unsupported(what, advice).args)
        self.what = what


def require_multiple(name: str, size: int, of: int, up_to: int | None = None) -> None:
    """For a size in config.json that the kernels limit. Raises `NotBuiltIn`."""
    if size % of or not 0 < size <= (up_to or size):
        limit = f", up to {up_to}" if up_to else ""
        raise NotBuiltIn(f"{name}={size}", f"it must be a multiple of {of}{limit}")


def require_range(name: str, size: int, least: int, most: int) -> None:
    """Like `require_multiple`."""
    if not least <= size <= most:
        raise NotBuiltIn(f"{name}={size}", f"it must be from {least} to {most}")


def refuse_options(fields: Mapping[str, Any], neutral_values: Mapping[str, object]) -> None:
    """Refuses options that are not implemented, unless each has the value that changes nothing.
    A tuple lists several such values."""
    for option, neutral in neutral_values.items():
        allowed = neutral if isinstance(neutral, tuple) else (neutral,)
        if fields.get(option) not in (None, *allowed):
            raise unsupported(f"{option}={fields[option]!r:.60}")
