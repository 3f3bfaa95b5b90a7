"""`serve.model`: a language model, an embedder or a reranker as a deployment.

A program that only deploys or calls a model imports no engine.
"""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headway.deployments.graph.build import AppBuilder, Deferred
from headway.deployments.graph.nodes import Application, Deployment, deployment
from headway.deployments.specs import DeploymentKey
from headway.exceptions import InvalidRequest
from headway.hosting.fingerprints import fingerprint_files, require_unchanged
from headway.hosting.handle import MODEL_TRAITS
from headway.hosting.split.deployment import add_stages, scheduler_options
from headway.protocols.routes import ROUTES
from headway.telemetry.stats import StatsSnapshot
from headway.validation.values import SECONDS, Json, int_rule

ENGINE_OPTIONS = (
    "max_model_len",
    "max_num_seqs",
    "kv_cache_memory",
    "kv_cache_dtype",
    "max_slowdown",
    "starvation_seconds",
    "starvation_share",
    "quantize",
    "speculation",
    "draft_model",
    "device",
    "threads",
    "trust_remote_code",
)
STAGE_TIMEOUT = 30
_MIN_ONGOING_REQUESTS = 16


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
    int_rule(f"a whole number from 1 to {10**9:,}", 1, 10**9).check("stages", stages)
    SECONDS.check("stage_timeout", stage_timeout)
    given = {key: value for key, value in options.items() if value is not None}
    engine = {key: given.pop(key) for key in ENGINE_OPTIONS if key in given}
    # Enough to refill the engine's slots at once, and few enough for a new replica to get work.
    slots = engine.get("max_num_seqs", 64)
    ongoing = max(_MIN_ONGOING_REQUESTS, 2 * slots if isinstance(slots, int) else 0)
    id = served_model_name or os.fspath(name)
    defaults = {"name": id, "num_replicas": replicas, "max_ongoing_requests": ongoing}
    source = Path(name) if isinstance(name, os.PathLike) else name
    settings = deployment(Model, **defaults | given)._settings
    if stages > 1 and settings.autoscaling_config:
        raise InvalidRequest("stages cannot be autoscaled; give a number of replicas", "stages")

    def find_version(builder: AppBuilder) -> ModelVersion:
        files, keys = None, None
        if builder.to_run or stages > 1:
            files = fingerprint_files(source, settings, sample=stages > 1)
        if stages > 1:
            keys = add_stages(builder, source, files, stages, engine, settings, (id, stage_timeout))
        return ModelVersion(files.digest if files else None, keys)

    own_settings = scheduler_options(settings) if stages > 1 else settings
    arguments = source, Deferred(find_version), id, engine, stage_timeout
    return Application(Deployment(Model, own_settings, MODEL_TRAITS), arguments, {})


class ModelVersion(NamedTuple):
    """What `serve.run` finds out about a model each time. If it changes, replicas are replaced."""

    files_digest: str | None
    stages: Sequence[DeploymentKey] | None
    """None for a whole model, and empty for an encoder that was asked to split."""


class Model:
    """The deployment. It has a method for each of `ROUTES`, such as `chat` and `embeddings`."""

    async def __init__(  # type: ignore[misc]
        self,
        source: str | Path,
        version: ModelVersion,
        id: str,
        options: Mapping[str, Any],
        stage_timeout: float,
    ) -> None:
        from headway.hosting.engines import start_engine
        from headway.hosting.host import ModelHost

        with require_unchanged(source):
            engine = await start_engine(source, options, version.stages, stage_timeout)
        self._host = ModelHost(engine, id)
        # `ModelHandle` calls these by name. A wrapper would be a second generator for each token.
        self._respond, self._stream = self._host.respond, self._host.stream
        path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib raises on an unknown user
        weights = str(path.resolve() if path.exists() else source)
        if quantize := options.get("quantize"):
            weights += f" in {quantize}"
        self._card = self._host.card | {"weights": weights, "files": version.files_digest}

    def _metadata(self) -> Json:
        claims = {f"the model name {self._card['id']!r}": self._card["weights"]}
        return {"models": [self._card], "claims": claims}

    def _stats(self) -> StatsSnapshot:
        return self._host.meter.read()


def _route_method(route: str) -> Callable[..., Awaitable[Json]]:
    async def method(self: Model, body: Json | None = None, /, **fields: Any) -> Json:
        """Takes the route's body, as a dict or as keywords, and returns its reply."""
        return await self._host.respond_to_handle(route, body, fields)

    return method


for _route in ROUTES:
    setattr(Model, _route, _route_method(_route))
