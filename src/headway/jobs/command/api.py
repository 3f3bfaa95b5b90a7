"""A Headway server's Files and Batches APIs, from a client's side."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from headway.exceptions import HeadwayError
from headway.protocols.parsing import Json

_RUN = "headway_run"
_PATIENCE = httpx.Timeout(300, connect=10)


class Unreachable(HeadwayError):
    pass


class BatchApi:
    def __init__(self, url: str, api_key: str | None, *, is_own: bool = False) -> None:
        """`url` may lack its scheme, and may end in /v1. No proxy applies to our own server."""
        self._url = url if "://" in url else f"http://{url}"
        with self._explained():
            self._client = httpx.Client(
                base_url=self._url.rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                timeout=_PATIENCE,
                trust_env=not is_own,
            )

    def close(self) -> None:
        self._client.close()

    def kind_of(self, model: str | None) -> str | None:
        listed = self._call("GET", "models").get("data", [])
        return next((each.get("kind") for each in listed if model in (None, each["id"])), None)

    def find(self, run: str) -> Json | None:
        query: Json = {"limit": 100}
        while True:
            page = self._call("GET", "batches", params=query)
            for batch in page["data"]:
                if (batch["metadata"] or {}).get(_RUN) == run:
                    return dict(batch)
            if not page["has_more"]:
                return None
            query["after"] = page["last_id"]

    def upload(self, path: Path) -> str:
        with path.open("rb") as file:
            files = {"file": (ascii(path.name)[1:-1], file)}
            return str(self._call("POST", "files", data={"purpose": "batch"}, files=files)["id"])

    def create(self, file_id: str, endpoint: str, model: str | None, run: str) -> Json:
        body = {"input_file_id": file_id, "endpoint": endpoint, "model": model}
        lasting = {"completion_window": "365d", "metadata": {_RUN: run}}
        return self._call("POST", "batches", json=body | lasting)

    def batch(self, id: str) -> Json:
        return self._call("GET", f"batches/{id}")

    def lines(self, file_id: str) -> Iterator[bytes]:
        with self._explained(), self._client.stream("GET", f"files/{file_id}/content") as response:
            _check(response)
            yield from map(str.encode, response.iter_lines())

    def delete(self, file_id: str) -> None:
        self._call("DELETE", f"files/{file_id}")

    def _call(self, method: str, path: str, **arguments: Any) -> Json:
        with self._explained():
            response = self._client.request(method, path, **arguments)
            _check(response)
            return dict(response.json())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Unreachable(f"cannot reach {self._url}: {error}") from None
        except (ValueError, LookupError, TypeError):
            raise Unreachable(f"{self._url} does not answer as a Headway server does") from None


def _check(response: httpx.Response) -> None:
    if response.status_code == 401:
        raise HeadwayError("the server needs a valid key; pass it with --api-key")
    if not response.is_success:
        response.read()
        raise HeadwayError(response.json()["error"]["message"])
