"""The client that `headway chat`, `status` and `graph` talk to a server with."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from headway.exceptions import HeadwayError
from headway.protocols.openai.errors import UPSTREAM_KEY
from headway.protocols.routes import LANGUAGE
from headway.server.keys import check_key

CONNECT_SECONDS = 10


class RemoteServer:
    """Every failure is a `HeadwayError` that says what to do."""

    def __init__(self, url: str, api_key: str | None) -> None:
        """`url` may lack its scheme, and may end in /v1."""
        self._url = url if "://" in url else f"http://{url}"
        headers = {"X-Priority": "interactive"}
        if api_key:
            check_key("--api-key", api_key)  # httpx would refuse it too, but would quote it
            headers["Authorization"] = f"Bearer {api_key}"
        with self._explained():
            self._client = httpx.Client(
                base_url=self._url.rstrip("/").removesuffix("/v1") + "/v1",
                headers=headers,
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            )

    def first_model(self) -> str:
        with self._explained():
            response = self._client.get("models")
            _check(response)
            listed = response.json()["data"]
            chatty = [each for each in listed if each.get("kind") in (LANGUAGE, None)]
            if not chatty:
                raise HeadwayError(f"{self._url} serves no language model")
            return str(chatty[0]["id"])

    def status(self) -> Any:
        with self._explained():
            response = self._client.get(self._client.base_url.join("../status"))
            _check(response)
            report = response.json()
            return {"deployments": report["deployments"]} | report

    def chat(self, body: Mapping[str, object]) -> Generator[str, None, None]:
        given = {name: value for name, value in body.items() if value is not None}
        request = {**given, "stream": True}
        with (
            self._explained(),
            self._client.stream("POST", "chat/completions", json=request) as response,
        ):
            _check(response)
            for line in response.iter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise HeadwayError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    yield choice["delta"].get("content") or ""

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.ConnectError as error:
            raise HeadwayError(
                f"cannot reach {self._url} ({error}); start a server with `headway serve MODEL`, "
                "or chat without one: `headway chat MODEL`"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise HeadwayError(f"the request to {self._url} failed: {error}") from None
        except (ValueError, LookupError, TypeError):
            raise HeadwayError(f"{self._url} does not answer in OpenAI's format") from None


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    if response.status_code == 401 and UPSTREAM_KEY not in response.text:
        raise HeadwayError("the server needs a valid key; pass it with --api-key")
    raise HeadwayError(response.json()["error"]["message"])
