"""The model routes. It imports none of their body types, which are slow to load."""

from typing import Any, NamedTuple

LANGUAGE, EMBEDDER, RERANKER = "language model", "embedder", "reranker"


class ModelRoute(NamedTuple):
    path: str
    kind: str
    """The kind of model that answers it."""
    streams: bool = False
    takes_images: bool = False


ROUTES = {
    "chat": ModelRoute("/v1/chat/completions", LANGUAGE, streams=True, takes_images=True),
    "completions": ModelRoute("/v1/completions", LANGUAGE, streams=True),
    "responses": ModelRoute("/v1/responses", LANGUAGE, streams=True, takes_images=True),
    "messages": ModelRoute("/v1/messages", LANGUAGE, streams=True, takes_images=True),
    "count_tokens": ModelRoute("/v1/messages/count_tokens", LANGUAGE, takes_images=True),
    "infill": ModelRoute("/infill", LANGUAGE, streams=True),
    "embeddings": ModelRoute("/v1/embeddings", EMBEDDER),
    "rerank": ModelRoute("/v1/rerank", RERANKER),
    "tokenize": ModelRoute("/tokenize", LANGUAGE),
    "detokenize": ModelRoute("/detokenize", LANGUAGE),
}
"""By the name of the method that a model's handle has for each."""

METHODS = {route.path: method for method, route in ROUTES.items()}

_CHAT_PROBE = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
PROBES: dict[str, dict[str, Any]] = {
    "chat": _CHAT_PROBE,
    "messages": _CHAT_PROBE,
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "responses": {"input": "Hi", "max_output_tokens": 16},
    "infill": {"input_prefix": "Hi", "input_suffix": "", "n_predict": 1},
    "embeddings": {"input": "Hi"},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}
"""The smallest request for each route that runs a model, to see whether the model can answer."""
