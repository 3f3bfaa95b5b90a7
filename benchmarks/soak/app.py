"""The app under test. `python -m benchmarks.soak.app ADDRESS VERSION` updates it."""

import sys

import numpy as np
from fastapi import FastAPI

import headway
from benchmarks.locations import MODEL
from headway import serve

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PLACES = ["harbour", "orchard", "library", "glacier", "bakery", "foundry", "desert", "theatre"]
PASSAGES = [f"The {place} opens at {hour} o'clock." for hour, place in enumerate(PLACES, 1)]
WATCHED = {"health_check_period_s": 2, "health_check_timeout_s": 4}
"""With the defaults, a frozen replica would last longer than a round."""

api = FastAPI()


@headway.remote
def square(numbers: np.ndarray, index: int) -> int:
    return int(numbers[index]) ** 2


@headway.remote
def sum_of_squares(count: int) -> int:
    numbers = headway.put(np.arange(200_000))  # large enough for shared memory
    return sum(headway.get([square.remote(numbers, index) for index in range(count)]))


@serve.deployment(**WATCHED)
class Doubler:
    def __init__(self, version: int) -> None:
        self.version = version

    @serve.batch(max_batch_size=8)
    async def __call__(self, numbers: list[int]) -> list[int]:
        return [2 * number for number in numbers]


@serve.deployment(num_replicas=2, priority="interactive", **WATCHED)
@serve.ingress(api)
class Front:
    async def __init__(self, version: int, doubler, embedder, reranker, llm) -> None:
        self.version, self.doubler = version, doubler
        self.embedder, self.reranker = embedder, reranker
        self.vectors = await self.embed(PASSAGES)

    @api.get("/about")
    def about(self):
        return {"version": self.version, "address": headway.init(ignore_reinit_error=True).address}

    @api.get("/search")
    async def search(self, q: str):
        (query,) = await self.embed([q])
        nearest = [PASSAGES[row] for row in np.argsort(-(self.vectors @ query))[:4]]
        reply = await self.reranker.rerank.remote(query=q, documents=nearest, top_n=1)
        return nearest[reply["results"][0]["index"]]

    @api.get("/squares")
    async def squares(self, count: int):
        return await self.doubler.remote(await sum_of_squares.remote(count))

    async def embed(self, texts: list[str]) -> np.ndarray:
        reply = await self.embedder.embeddings.remote(input=texts)
        return np.float32([item["embedding"] for item in reply["data"]])


def bind(version: int):
    # A small KV pool is full within a minute, so that its filling does not look like a leak.
    llm = serve.model(MODEL, max_num_seqs=8, max_model_len=1024, kv_cache_memory="48MB")
    return Front.bind(
        version, Doubler.bind(version), serve.model(EMBEDDER), serve.model(RERANKER), llm
    )


app = bind(0)

if __name__ == "__main__":
    from benchmarks.soak.app import bind as bind_by_name  # so that replicas import this module

    headway.init(address=sys.argv[1])
    serve.run(bind_by_name(int(sys.argv[2])))
