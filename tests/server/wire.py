"""Reads replies as they are on the wire, where the official client would be lenient."""

import json
from typing import Any, TypeVar

import httpx
import pytest
from pydantic import BaseModel

T = TypeVar("T", bound=BaseModel)

legacy_completions = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
"""The official client warns on every use of /v1/completions."""


def strictly(reply_type: type[T], content: object) -> T:
    return reply_type.model_validate(content, strict=True, extra="forbid")


def reply_of(response: httpx.Response) -> Any:
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=_refuse_constant)


def events_of(response: httpx.Response) -> list[Any]:
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, end = response.text.split("\n\n")
    assert end == ""
    assert all(event.startswith("data: ") for event in events)
    is_whole = events[-1] == "data: [DONE]"
    texts = events[:-1] if is_whole else events
    chunks = [json.loads(text[6:], parse_constant=_refuse_constant) for text in texts]
    assert is_whole != ("error" in chunks[-1]), "a stream ends with [DONE] or else with an error"
    return chunks


def named_events_of(response: httpx.Response) -> list[Any]:
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *texts, end = response.text.split("\n\n")
    names, data = zip(*(text.split("\ndata: ") for text in texts), strict=True)
    events = [json.loads(each, parse_constant=_refuse_constant) for each in data]
    assert (list(names), end) == ([f"event: {event['type']}" for event in events], "")
    return events


def anthropic_error_of(response: httpx.Response, status: int) -> dict[str, Any]:
    assert response.status_code == status, response.text
    body = response.json()
    assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    return body["error"]


def error_of(response: httpx.Response, status: int) -> dict[str, Any]:
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def _refuse_constant(name: str) -> None:
    raise AssertionError(f"{name} is not JSON")
