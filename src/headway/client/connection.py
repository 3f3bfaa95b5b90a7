"""The HTTP client of `headway chat`, `status`, `graph` and `batch`."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import httpx

from headway.exceptions import HeadwayError
from headway.protocols.openai.errors import UPSTREAM_KEY
from headway.protocols.routes import LANGUAGE
from headway.protocols.sse import DONE, EventParser, ServerSentEvent
from headway.server.keys import check_key
from headway.validation.values import Json

CONNECT_SECONDS = 10
_URGENT = {"X-Priority": "interactive"}


class Unreachable(HeadwayError):
    """The server did not answer, or did not answer in OpenAI's format."""


class RemoteServer:
    """A client of any OpenAI-compatible server. Only Headway has `status`.

    Paths are relative to /v1. Every failure is a `HeadwayError` that says what to do.
    """

    def __init__(
        self, url: str, api_key: str | None, *, timeout: float | None = None, direct: bool = False
    ) -> None:
        """`url` may lack its scheme, and may end in /v1. No proxy applies if it is `direct`."""
        check_key("--api-key", api_key or None)  # httpx would refuse it too, but would quote it
        self.url = url if "://" in url else f"http://{url}"
        with self._explained():
            self._client = httpx.Client(
                base_url=self.url.rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS),
                trust_env=not direct,
            )

    def first_model(self) -> str:
        with self.json("GET", "models") as listed:
            models = [each for each in listed["data"] if each.get("kind") in (LANGUAGE, None)]
            if not models:
                raise HeadwayError(f"{self.url} serves no language model")
            return str(models[0]["id"])

    def status(self) -> Any:
        with self.json("GET", "../status") as report:
            return {"deployments": report["deployments"]} | report

    def chat(self, body: Mapping[str, object]) -> Generator[tuple[str, str], None, None]:
        """Yields more of the reply's thinking and more of its answer."""
        given = {name: value for name, value in body.items() if value is not None}
        with self.request(
            "POST", "chat/completions", json=given | {"stream": True}, headers=_URGENT
        ) as response:
            is_whole = False
            for data, name in _events(response):
                if data == DONE:
                    is_whole = True
                    continue
                chunk = json.loads(data)
                if error := chunk.get("error", chunk if name == b"error" else None):
                    raise HeadwayError(error if isinstance(error, str) else error["message"])
                for choice in chunk["choices"]:
                    is_whole |= bool(choice.get("finish_reason"))  # some servers send no [DONE]
                    delta = choice["delta"]
                    thought = delta.get("reasoning_content") or delta.get("reasoning")
                    yield thought or "", delta.get("content") or ""
        if not is_whole:
            raise HeadwayError(f"the stream from {self.url} ended before its reply did")

    @contextmanager
    def request(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        """An error that the block raises while parsing the reply becomes `Unreachable` too."""
        with self._explained(), self._client.stream(method, path, **arguments) as response:
            if not response.is_success:
                response.read()
                raise _refusal(response)
            yield response

    @contextmanager
    def json(self, method: str, path: str, **arguments: Any) -> Iterator[Json]:
        with self.request(method, path, **arguments) as response:
            response.read()
            yield dict(response.json())

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.ConnectError as error:
            raise Unreachable(
                f"cannot reach {self.url} ({error}); start a server with `headway serve MODEL`"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Unreachable(f"the request to {self.url} failed: {error}") from None
        except (ValueError, LookupError, TypeError):
            raise Unreachable(f"{self.url} does not answer in OpenAI's format") from None


def _refusal(response: httpx.Response) -> HeadwayError:
    if response.status_code == 401 and UPSTREAM_KEY not in response.text:
        return HeadwayError("the server needs a valid key; pass it with --api-key")
    return HeadwayError(response.json()["error"]["message"])


def _events(response: httpx.Response) -> Iterator[ServerSentEvent]:
    parser = EventParser()
    for piece in chain(response.iter_bytes(), [b"\n\n"]):  # the last blank line may be missing
        yield from (event for event in parser.feed(piece) if event.data)
