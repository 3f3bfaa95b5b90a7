"""How the commands talk to a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from headway.exceptions import HeadwayError
from headway.protocols.openai.errors import UPSTREAM_KEY
from headway.protocols.parsing import Json

CONNECT_SECONDS = 10


class Unreachable(HeadwayError):
    """No answer came, or none that a server of this kind would give."""


class ServerConnection:
    """Paths are relative to /v1. Every failure is a `HeadwayError` that says what to do."""

    def __init__(
        self, url: str, api_key: str | None, *, patience: float | None = None, direct: bool = False
    ) -> None:
        """`url` may lack its scheme, and may end in /v1. No proxy applies if it is `direct`."""
        self.url = url if "://" in url else f"http://{url}"
        with self._explained():
            self._client = httpx.Client(
                base_url=self.url.rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                timeout=httpx.Timeout(patience, connect=CONNECT_SECONDS),
                trust_env=not direct,
            )

    @contextmanager
    def request(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        """A reply that the block cannot make sense of is explained too."""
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
