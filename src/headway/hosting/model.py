"""`serve.model`: a language model, an embedder or a reranker as a deployment.

A program that only deploys or calls a model imports no engine.
"""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from headway.deployments.graph.build import Deferred
from headway.deployments.graph.nodes import Application, Deployment, Stages, deployment
from headway.deployments.options import check_option
from headway.deployments.specs import DeploymentKey
from headway.exceptions import InvalidRequest
from headway.hosting.fingerprints import FileFingerprint, fingerprint_files, unchanged
from headway.hosting.split.deployment import bind_stages, scheduler_options
from headway.telemetry.stats import StatsSnapshot

Json = dict[str, Any]

ENGINE_OPTIONS = (
    "max_model_len",
    "max_num_seqs",
    "kv_cache_memory",
    "max_slowdown",
    "starvation_seconds",
    "starvation_share",
    "quantize",
    "device",
    "trust_remote_code",
)
STAGE_TIMEOUT = 30
_SMALLEST_WINDOW = 16


def model(
    name: str | os.PathLike[str],
    *,
    served_model_name: str | None = None,
    replicas: int | None = None,
    stages: int = 1,
    stage_timeout: float = STAGE_TIMEOUT,
    **options: Any,
) -> Application:
    """A hub name, folder or GGUF file, bound and ready to run or to pass to another deployment.

    It takes the model flags of `headway serve` as keywords, and the options of any deployment.
    """
    if not isinstance(name, str | os.PathLike):
        raise InvalidRequest(f"a model is a Hugging Face name or a path; got {name!r:.60}")
    check_option("stages", stages)
    check_option("stage_timeout", stage_timeout)
    given = {key: value for key, value in options.items() if value is not None}
    engine = {key: given.pop(key) for key in ENGINE_OPTIONS if key in given}
    # Enough to refill the engine's slots at once, and few enough for a new replica to get work.
    slots = engine.get("max_num_seqs", 64)
    window = max(_SMALLEST_WINDOW, 2 * slots if isinstance(slots, int) else 0)
    id = served_model_name or os.fspath(name)
    defaults = {"name": id, "num_replicas": replicas, "max_ongoing_requests": window}
    source = Path(name) if isinstance(name, os.PathLike) else name
    whole = deployment(Model, **defaults | given)._settings
    stamp = Deferred(partial(fingerprint_files, source, whole))
    if stages == 1:
        return Application(Deployment(Model, whole), (source, stamp, id, engine), {})
    if whole.autoscaling_config:
        raise InvalidRequest("stages cannot be autoscaled; give a number of replicas", "stages")
    parts = Stages(partial(bind_stages, source, stages, engine, whole, (id, stage_timeout)))
    arguments = source, stamp, id, engine, parts, stage_timeout
    return Application(Deployment(Model, scheduler_options(whole)), arguments, {})


class Model:
    """Each public method takes a route's body, as keywords or as a dict, and gives its reply."""

    async def __init__(  # type: ignore[misc]
        self,
        source: str | Path,
        stamp: FileFingerprint | None,
        id: str,
        options: Mapping[str, Any],
        stages: Sequence[DeploymentKey] | None = None,
        stage_timeout: float = 0,
    ) -> None:
        from headway.hosting.engines import start_engine
        from headway.hosting.host import ModelHost

        with unchanged(source):
            engine = await start_engine(source, options, stages, stage_timeout)
        self._host = ModelHost(engine, id)
        path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib raises on an unknown user
        weights = str(path.resolve() if path.exists() else source)
        if quantize := options.get("quantize"):
            weights += f" in {quantize}"
        self._identity = {"claims": {f"the model name {id!r}": weights}, "files": stamp}

    async def chat(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("chat", _merged(body, fields))

    async def completions(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("completions", _merged(body, fields))

    async def responses(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("responses", _merged(body, fields))

    async def messages(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("messages", _merged(body, fields))

    async def count_tokens(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("count_tokens", _merged(body, fields))

    async def embeddings(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("embeddings", _merged(body, fields))

    async def rerank(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("rerank", _merged(body, fields))

    async def tokenize(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("tokenize", _merged(body, fields))

    async def detokenize(self, body: Json | None = None, /, **fields: Any) -> Json:
        return await self._host.answer("detokenize", _merged(body, fields))

    async def _respond(self, method: str, raw: bytes) -> tuple[bytes, int]:
        """For the server: JSON in and out, and the number of inputs that were cut."""
        return await self._host.respond(method, raw)

    async def _stream(
        self, method: str, notes: list[Any], body: Json | bytes | None = None, /, **fields: Any
    ) -> AsyncIterator[tuple[list[Json], Any]]:
        """What `ModelStream` calls. The server gives the body as JSON."""
        request = body if isinstance(body, bytes) else _merged(body, fields)
        steps = self._host.stream(method, request, notes)
        try:
            async for step in steps:
                yield step
        finally:
            await steps.aclose()

    def _card(self) -> Json:
        return self._host.card | self._identity

    def _figures(self) -> StatsSnapshot:
        return self._host.meter.read()


def _merged(body: Json | None, fields: Json) -> Json:
    if not isinstance(body, Mapping | None):
        raise InvalidRequest(f"give the request's fields as keywords or a dict; got {body!r:.60}")
    return {**(body or {}), **fields}
