"""Sends the benchmark's one kind of request: a streamed, greedy completion of a random prompt."""

import asyncio
import json
import random
from dataclasses import dataclass
from http import HTTPStatus

import httpx

from headway.bench.replies import Timing, read_error, read_first_model, read_timing
from headway.bench.transport import Reply, exchange
from headway.exceptions import HeadwayError, InvalidRequest

# Past the special and byte tokens that open most vocabularies, and within the smallest of them.
PROMPT_TOKEN_IDS = range(1_000, 30_000)


@dataclass(frozen=True, slots=True)
class Request:
    prompt_tokens: int
    output_tokens: int
    priority: int = 0


class Client:
    """A server's address, with or without `/v1`. `timeout` is in seconds, for each request."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        model: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._root = _api_root(url)
        self._headers = {"Content-Type": "application/json", **_authorization(api_key)}
        self._model = model
        self._timeout = timeout
        # Never seeded: a second run on the same server would find the first one's prompts cached.
        self._random = random.Random()

    async def model(self) -> str:
        """The model that was named, or else the first that the server lists."""
        if self._model is None:
            self._model = read_first_model(await self._call("GET", "models"))
        return self._model

    async def complete(self, request: Request) -> Timing:
        """Raises `HeadwayError` if the server fails, or does less than was asked."""
        body = {
            "model": await self.model(),
            "prompt": self._random.choices(PROMPT_TOKEN_IDS, k=request.prompt_tokens),
            "max_tokens": request.output_tokens,
            "priority": request.priority,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = await self._call("POST", "completions", json.dumps(body).encode())
        return read_timing(reply, request.prompt_tokens, request.output_tokens)

    async def _call(self, method: str, route: str, body: bytes = b"") -> Reply:
        url = self._root.join(route)
        try:
            async with asyncio.timeout(self._timeout):
                reply = await exchange(method, url, self._headers, body)
        except TimeoutError:
            raise HeadwayError(f"{url} did not finish a reply in {self._timeout:g} s") from None
        if reply.status != HTTPStatus.OK:
            hint = " (check --api-key)" if reply.status == HTTPStatus.UNAUTHORIZED else ""
            raise HeadwayError(f"{url} answered {reply.status}{hint}: {read_error(reply)}")
        return reply


def _api_root(url: str) -> httpx.URL:
    refusal = InvalidRequest(f"expected a URL such as http://127.0.0.1:8000; got {url!r}", "url")
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        raise refusal from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise refusal
    if parsed.port is not None and not 0 < parsed.port < 2**16:
        raise refusal
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1") + "/v1/")


def _authorization(api_key: str | None) -> dict[str, str]:
    if api_key is None:
        return {}
    if not (api_key.isascii() and api_key.isprintable()):
        raise InvalidRequest("the API key must be printable ASCII on one line", "api_key")
    return {"Authorization": f"Bearer {api_key}"}
