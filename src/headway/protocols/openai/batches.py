"""The requests of OpenAI's Files and Batches APIs."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from headway.protocols.body import Fields
from headway.protocols.parsing import Integer, expects
from headway.protocols.routes import METHODS

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
MAX_WINDOW_DAYS = 365

_LIFETIME = Field(ge=3600, le=30 * _UNITS["d"])


def window_seconds(window: str) -> int:
    match = re.fullmatch(r"([0-9]{1,8})([smhd])", window)
    seconds = int(match[1]) * _UNITS[match[2]] if match else 0
    if not 0 < seconds <= MAX_WINDOW_DAYS * _UNITS["d"]:
        raise ValueError(window)
    return seconds


def _window(window: str) -> str:
    window_seconds(window)
    return window


def _endpoint(path: str) -> str:
    if path not in METHODS:
        raise ValueError(path)
    return path


class ExpiresAfter(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Integer, _LIFETIME]


class BatchBody(Fields):
    """Starts a job that answers each line of an uploaded file."""

    input_file_id: str
    endpoint: Annotated[str, AfterValidator(_endpoint), expects(f"one of {', '.join(METHODS)}")]
    completion_window: Annotated[
        str,
        AfterValidator(_window),
        expects(f"a time such as 30m, 24h or 7d, up to {MAX_WINDOW_DAYS}d"),
    ] = "24h"
    metadata: (
        Annotated[
            dict[
                Annotated[str, StringConstraints(max_length=64)],
                Annotated[str, StringConstraints(max_length=512)],
            ],
            Field(max_length=16),
            expects("up to 16 strings of 512 characters, under keys of up to 64"),
        ]
        | None
    ) = None
    output_expires_after: ExpiresAfter | None = None
    model: Annotated[str, Field(max_length=4096)] | None = None
    """Headway's own: it answers every line, whatever the line names."""


class UploadFields(BaseModel):
    """The parts of an upload's form, beside the file."""

    purpose: Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    lifetime: Annotated[int, _LIFETIME] | None = Field(None, alias="expires_after[seconds]")


class BatchesQuery(BaseModel):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20


class FilesQuery(BaseModel):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None
