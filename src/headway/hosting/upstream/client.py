"""Single requests to an upstream engine. Each failure is an `UpstreamError`."""

import ssl
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

import httpx

from headway.exceptions import DeploymentUnavailableError, InvalidRequest, UpstreamError
from headway.hosting.upstream.replies import error_from_response, model_ids, read_events
from headway.validation.values import Json

CONNECT_SECONDS = 5
LISTING_SECONDS = 10
MODELS = "/v1/models"


@dataclass(frozen=True)
class UpstreamAddress:
    root: str
    """Without `/v1`, a password or a query, so it is safe to show."""
    query: str = field(repr=False)
    login: tuple[str, str] | None = field(repr=False)
    api_key: str | None = field(repr=False)

    @classmethod
    def parse(cls, text: str, api_key: str | None) -> Self:
        """`text` may lack its scheme, and may end in /v1. Raises `InvalidRequest`."""
        # The text is not quoted: in a malformed URL there is no telling which part is a password.
        invalid = InvalidRequest("upstream must be a URL such as http://127.0.0.1:8080", "upstream")
        try:
            url = httpx.URL(text if "://" in text else f"http://{text}")
        except (httpx.InvalidURL, UnicodeError):
            raise invalid from None
        is_http = url.scheme in ("http", "https") and url.raw_host
        is_bad_port = url.port is not None and not 0 < url.port < 2**16
        if not is_http or is_bad_port or "@" in url.path + url.fragment:
            raise invalid
        login = (url.username, url.password) if url.userinfo else None
        if login and api_key:
            raise InvalidRequest(
                "upstream takes a password in its URL or a key, not both", "upstream"
            )
        bare = url.copy_with(userinfo=b"", query=None, fragment=None)
        return cls(str(bare).rstrip("/").removesuffix("/v1"), url.query.decode(), login, api_key)

    def url(self, path: str) -> str:
        return f"{self.root}{path}?{self.query}".removesuffix("?")


class UpstreamClient:
    """Cancelling a call closes its connection, which is how an engine learns to stop.

    It is given only bodies, so no header of a caller's can reach the upstream.
    """

    def __init__(self, address: UpstreamAddress) -> None:
        self._address = address
        key = {"Authorization": f"Bearer {address.api_key}"} if address.api_key else {}
        self._http = httpx.AsyncClient(
            auth=address.login,
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **key},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            # A bounded pool would be one more queue without priorities.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
            verify=ssl.create_default_context(),
            trust_env=False,
        )

    async def models(self) -> list[str]:
        """The ids of the engine's models, at least one. Raises `DeploymentUnavailableError`."""
        listing = self._address.root + MODELS
        try:
            with self._explaining_errors():
                response = await self._list()
            if not response.is_success:
                raise error_from_response(response)
            ids = model_ids(response.content)
        except UpstreamError as error:
            problem = f"cannot get a list of models from {listing}: {error!s:.200}"
            raise DeploymentUnavailableError(problem) from None
        if not ids:
            raise DeploymentUnavailableError(f"{listing} lists no models; load one there first")
        return ids

    async def check(self, known_ids: list[str]) -> None:
        """Raises `DeploymentUnavailableError` if the engine is gone, or lists other models, which
        only a new replica can publish. An engine that is slow, or lists none, counts as busy."""
        with suppress(httpx.HTTPError, UpstreamError):
            try:
                ids = model_ids((await self._list()).content)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                problem = f"cannot connect to the upstream at {self._address.root}"
                raise DeploymentUnavailableError(problem) from None
            if ids and set(ids) != set(known_ids):
                raise DeploymentUnavailableError("the upstream's models have changed")

    async def post(self, path: str, body: bytes) -> bytes:
        with self._explaining_errors():
            response = await self._http.post(self._address.url(path), content=body)
        if not response.is_success:
            raise error_from_response(response)
        return response.content

    async def stream(
        self, path: str, body: bytes, num_choices: int
    ) -> AsyncGenerator[list[Json], None]:
        """Yields the reply's chunks, as many at once as have arrived, and at least once."""
        is_empty = True
        with self._explaining_errors():
            async with self._http.stream("POST", self._address.url(path), content=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise error_from_response(response)
                async with aclosing(read_events(response.aiter_bytes(), num_choices)) as steps:
                    async for chunks in steps:
                        is_empty = False
                        yield chunks
        if is_empty:
            raise UpstreamError("the upstream did not answer with a stream of events")

    async def _list(self) -> httpx.Response:
        timeout = httpx.Timeout(LISTING_SECONDS, connect=CONNECT_SECONDS)
        return await self._http.get(self._address.url(MODELS), timeout=timeout)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise UpstreamError(f"the connection to the upstream failed ({cause})") from None
