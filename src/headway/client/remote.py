"""What `headway chat`, `status` and `graph` ask of a server."""

import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from headway.client.connection import ServerConnection
from headway.exceptions import HeadwayError
from headway.protocols.routes import LANGUAGE
from headway.server.keys import check_key

_URGENT = {"X-Priority": "interactive"}


class RemoteServer:
    def __init__(self, url: str, api_key: str | None) -> None:
        check_key("--api-key", api_key or None)  # httpx would refuse it too, but would quote it
        self._connection = ServerConnection(url, api_key)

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
            is_whole = False
            for data in _data_lines(response.iter_bytes()):
                if data == b"[DONE]":
                    is_whole = True
                    continue
                chunk = json.loads(data)
                if error := chunk.get("error"):
                    raise HeadwayError(error if isinstance(error, str) else error["message"])
                for choice in chunk["choices"]:
                    is_whole |= bool(choice.get("finish_reason"))  # some servers send no [DONE]
                    yield choice["delta"].get("content") or ""
        if not is_whole:
            raise HeadwayError(f"the stream from {self._connection.url} ended before its reply did")

    def close(self) -> None:
        self._connection.close()


def _data_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """httpx's own lines also end at U+2028, which a reply's text may hold."""
    unfinished = b""
    for piece in chain(pieces, [b"\n"]):
        *lines, unfinished = (unfinished + piece).split(b"\n")
        yield from (line[5:].strip() for line in lines if line.startswith(b"data:"))
