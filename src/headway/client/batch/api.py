"""A Headway server's Files and Batches APIs, from a client's side."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headway.client.connection import ServerConnection
from headway.protocols.parsing import Json

_RUN = "headway_run"
_PATIENCE = 300


class BatchApi:
    def __init__(self, url: str, api_key: str | None, *, is_own: bool = False) -> None:
        self._connection = ServerConnection(url, api_key, patience=_PATIENCE, direct=is_own)

    def close(self) -> None:
        self._connection.close()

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

    def create(self, file_id: str, endpoint: str, model: str | None, run: str, name: str) -> Json:
        body = {"input_file_id": file_id, "endpoint": endpoint, "model": model}
        name = name.encode(errors="replace").decode()  # a file's name need not be text
        lasting = {"completion_window": "365d", "metadata": {_RUN: run, "name": name}}
        return self._call("POST", "batches", json=body | lasting)

    def batch(self, id: str) -> Json:
        return self._call("GET", f"batches/{id}")

    def lines(self, file_id: str) -> Iterator[bytes]:
        with self._connection.request("GET", f"files/{file_id}/content") as response:
            yield from map(str.encode, response.iter_lines())

    def delete(self, file_id: str) -> None:
        self._call("DELETE", f"files/{file_id}")

    def _call(self, method: str, path: str, **arguments: Any) -> Json:
        with self._connection.json(method, path, **arguments) as reply:
            return reply
