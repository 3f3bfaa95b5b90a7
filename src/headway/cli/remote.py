"""What `headway chat`, `status` and `graph` ask of a server."""

import json
from collections.abc import Generator, Mapping
from typing import Any

from headway.connection import Connection
from headway.exceptions import HeadwayError
from headway.protocols.routes import LANGUAGE
from headway.server.keys import check_key

_URGENT = {"X-Priority": "interactive"}


class RemoteServer:
    def __init__(self, url: str, api_key: str | None) -> None:
        check_key("--api-key", api_key or None)  # httpx would refuse it too, but would quote it
        self._connection = Connection(url, api_key)

    def first_model(self) -> str:
        with self._connection.json("GET", "models") as listed:
            chatty = [each for each in listed["data"] if each.get("kind") in (LANGUAGE, None)]
            if not chatty:
                raise HeadwayError(f"{self._connection.url} serves no language model")
            return str(chatty[0]["id"])

    def status(self) -> Any:
        with self._connection.json("GET", "../status") as report:
            return {"deployments": report["deployments"]} | report

    def chat(self, body: Mapping[str, object]) -> Generator[str, None, None]:
        given = {name: value for name, value in body.items() if value is not None}
        with self._connection.request(
            "POST", "chat/completions", json=given | {"stream": True}, headers=_URGENT
        ) as response:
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
        self._connection.close()
