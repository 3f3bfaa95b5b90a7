"""The smallest request for each route that runs a model, to see whether the model can answer."""

from headway.protocols.parsing import Json

_GREETING = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
PROBES: dict[str, Json] = {
    "chat": _GREETING,
    "messages": _GREETING,
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "responses": {"input": "Hi", "max_output_tokens": 16},
    "embeddings": {"input": "Hi"},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}
