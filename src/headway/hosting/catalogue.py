"""The models and apps that are being served, read from the controller's table."""

import logging
import pickle
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from headway.deployments.graph.execution import GraphHandle
from headway.deployments.routing.handle import ASGI_METHOD, DeploymentHandle
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey, Entrypoint, RoutingTable
from headway.hosting.handle import ModelHandle, ModelStream
from headway.protocols.openai.errors import ModelNotFound
from headway.validation.values import Json

logger = logging.getLogger("headway.serve")


def served_cards(table: RoutingTable) -> dict[str, tuple[DeploymentKey, Json]]:
    """Each served model's deployment and card, by the model's id.

    `check_claims` refuses most clashes of ids. Of the rest, a local model hides an upstream's, and
    the upstream that listed an id first hides one that listed it later. If one model is bound
    twice, the first deployment answers, unless the second has loaded newer files.
    """
    served: dict[str, tuple[DeploymentKey, Json]] = {}
    for key, target in table.targets.items():
        if target.metadata and target.in_service and not key.identity:
            for card in map(dict, target.metadata["models"]):
                _, known = served.setdefault(card["id"], (key, card))
                if "weights" in card and card["weights"] == known.get("weights"):
                    if card["files"] != known["files"] and card["created"] >= known["created"]:
                        served[card["id"]] = key, card
                elif known is not card:
                    kept, lost = sorted((known, card), key=lambda c: (not c["kind"], c["created"]))
                    if kept is card:
                        served[card["id"]] = key, card
                    _log_clash(card["id"], kept["description"], lost["description"])
    return served


@lru_cache(maxsize=1024)  # so that each is logged once, not with every table
def _log_clash(id: str, kept: str, hidden: str) -> None:
    logger.warning(
        "Two models are named %r: requests go to the one (%s), and none to the other (%s). "
        "Rename one to serve both.",
        *(id, kept, hidden),
    )


def listed_id(name: str, ids: Container[str]) -> str:
    """Ollama lists `llama3` as `llama3:latest`, and answers to both."""
    return f"{name}:latest" if name not in ids and f"{name}:latest" in ids else name


@dataclass(frozen=True)
class ServedModel:
    card: Json
    """What its replicas publish: its id, kind and limits. An upstream engine's model has None for
    `kind` and `max_model_len`, and takes any route."""
    handle: ModelHandle
    priority: float | None
    capacity: int
    """How many requests of one tenant and class its replicas take at once."""

    async def respond(self, method: str, fields: Json, raw: bytes) -> tuple[bytes, int]:
        """`raw` is `fields` as JSON. Returns what `ModelHost.respond` does."""
        response = self.handle._submit_unary("_respond", fields, ((method, raw), {}))
        return await response  # type: ignore[no-any-return]

    def stream(self, method: str, fields: Json, raw: bytes) -> ModelStream:
        """Its steps are the bytes of server-sent events."""
        return self.handle._submit_stream(method, fields, ((raw,), {}), as_events=True)

    def listing(self) -> Json:
        return {
            "id": self.card["id"],
            "object": "model",
            "created": int(self.card["created"]),
            "owned_by": "headway",
            "kind": self.card["kind"],
            "max_model_len": self.card["max_model_len"],
        }


@dataclass(frozen=True)
class ServedApp:
    prefix: str
    """Empty for the root."""
    entrypoint: Entrypoint
    handle: Any


class Catalogue:
    """Finds the model or the app that answers a request, in the latest routing table."""

    def __init__(self, table_cache: RoutingTableCache) -> None:
        self._table_cache = table_cache
        self._table = RoutingTable()
        self._models: dict[str, ServedModel] = {}
        self._apps: list[ServedApp] = []  # the longest prefix first

    @property
    def status(self) -> Json:
        return dict(self._table_cache.table.status)

    @property
    def models(self) -> dict[str, ServedModel]:
        self._update()
        return self._models

    def model(self, name: str | None, kind: str | None = None) -> ServedModel:
        """A request that names no model gets the first that can answer it."""
        models = self.models
        if name and (model := models.get(listed_id(name, models))):
            return model
        fitting = [id for id, each in models.items() if kind in (None, each.card["kind"])]
        fitting += [id for id, each in models.items() if kind and each.card["kind"] is None]
        if fitting and not name:
            return models[fitting[0]]
        if not name:
            raise ModelNotFound(f"no {kind} is served here", "model")
        advice = f"; use {' or '.join(map(repr, fitting))}" if fitting else ""
        raise ModelNotFound(f"the model {name!r:.200} is not served here{advice}", "model")

    def app(self, path: str) -> ServedApp | None:
        self._update()
        for app in self._apps:
            if path == app.prefix or path.startswith(app.prefix + "/"):
                return app
        return None

    def is_healthy(self) -> bool:
        """Whether every running app can answer now. What is still being deployed does not count."""
        table = self._table_cache.table
        return all(
            target.replicas or target.scaled_to_zero or not target.in_service
            for target in table.targets.values()
        )

    def _update(self) -> None:
        if (table := self._table_cache.table) is self._table:
            return
        self._table, self._models = table, {}
        for id, (key, card) in served_cards(table).items():
            target = table.targets[key]
            handle = ModelHandle(key, table_cache=self._table_cache)
            capacity = target.max_ongoing_requests * max(1, len(target.replicas))
            self._models[id] = ServedModel(card, handle, target.priority, capacity)
        self._apps = [
            ServedApp(entrypoint.route_prefix.rstrip("/"), entrypoint, self._handle(entrypoint))
            for entrypoint in table.entrypoints.values()
            if entrypoint.route_prefix and entrypoint.style
        ]
        self._apps.sort(key=lambda app: -len(app.prefix))

    def _handle(self, entrypoint: Entrypoint) -> DeploymentHandle | GraphHandle:
        handle = pickle.loads(entrypoint.handle)
        if isinstance(handle, GraphHandle):
            return replace(handle, _table_cache=self._table_cache)
        method = ASGI_METHOD if entrypoint.style == "asgi" else "__call__"
        own = DeploymentHandle(handle._key, method=method, table_cache=self._table_cache)
        return own.options(stream=entrypoint.style != "json")
