"""The texts of the encoders' benchmark, and its workloads over HTTP."""

import http.client
import json
import random
import threading
import time
from base64 import b64decode
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from headway.exceptions import HeadwayError

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

SEARCHES = 8
SEARCH_GAP_SECONDS = 0.4
BULK_CLIENTS = 4
BULK_PASSAGES = 64

_WORDS = """the of and to in a is that for it as with was on by at from this which are be or an
tide harbour boat river city market history music school water energy village station language
government century system research company season children building island winter question
rises carries follows remains became shows opened called known large early local northern""".split()  # noqa: SIM905
_random = random.Random(0)


def text(words: int) -> str:
    return " ".join(_random.choices(_WORDS, k=words))


QUERIES = [text(8) for _ in range(100)]
PASSAGES = [text(_random.randint(20, 180)) for _ in range(256)]
_CANDIDATES = [text(100) for _ in range(20)]
_DOCUMENTS = [text(150) for _ in range(BULK_PASSAGES)]


class EncoderClient:
    """One connection that stays open. It shares the server's cores, so it is a light one."""

    def __init__(self, port: int, priority: str = "normal") -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        self._headers = {"Content-Type": "application/json", "X-Priority": priority}

    def embed(self, texts: list[str]) -> np.ndarray:
        """In base64, as OpenAI's own client asks for them."""
        reply = self._post("embeddings", model=EMBEDDER, input=texts, encoding_format="base64")
        return np.stack([np.frombuffer(b64decode(d["embedding"]), "<f4") for d in reply["data"]])

    def search(self, query: str) -> None:
        self.embed([query])
        self._post("rerank", model=RERANKER, query=query, documents=_CANDIDATES)

    def close(self) -> None:
        self._connection.close()

    def _post(self, route: str, **body: object) -> Any:
        self._connection.request("POST", f"/v1/{route}", json.dumps(body).encode(), self._headers)
        response = self._connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise HeadwayError(f"/v1/{route} answered {response.status}: {content[:200]!r}")
        return json.loads(content)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


@dataclass(frozen=True)
class SearchBesideReindex:
    idle_search_seconds: float
    busy_search_seconds: float
    """Both are medians."""
    reindex_alone: float
    reindex_left_over: float
    """Passages a second. The second counts only the time that idle searches would leave."""


def search_during_reindex(port: int) -> SearchBesideReindex:
    """Each re-index is timed from its start to its last reply, so no work is partly counted."""
    idle = median(_search(port))
    with _reindexing(port) as alone:
        time.sleep(SEARCHES * SEARCH_GAP_SECONDS)
    with _reindexing(port) as beside:
        busy = median(_search(port))
    left_over = beside.seconds - SEARCHES * idle
    return SearchBesideReindex(
        idle, busy, alone.passages / alone.seconds, beside.passages / left_over
    )


def _search(port: int) -> list[float]:
    latencies = []
    with closing(EncoderClient(port, "interactive")) as client:
        for query in QUERIES[:SEARCHES]:
            time.sleep(SEARCH_GAP_SECONDS)
            latencies.append(seconds(client.search, query))
    return latencies


@dataclass
class _Reindex:
    passages: int = 0
    seconds: float = 0.0


@contextmanager
def _reindexing(port: int) -> Iterator[_Reindex]:
    """Keeps the bulk clients busy throughout the block. The totals are filled in after it."""
    stop, totals = threading.Event(), _Reindex()

    def send() -> int:
        passages = 0
        with closing(EncoderClient(port, "bulk")) as client:
            while not stop.is_set():
                passages += len(client.embed(_DOCUMENTS))
        return passages

    started = time.perf_counter()
    with ThreadPoolExecutor(BULK_CLIENTS) as threads:
        clients = [threads.submit(send) for _ in range(BULK_CLIENTS)]
        try:
            yield totals
        finally:
            stop.set()
    totals.seconds = time.perf_counter() - started
    totals.passages = sum(client.result() for client in clients)
