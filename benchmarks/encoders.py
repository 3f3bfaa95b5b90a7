"""`python -m benchmarks.encoders`: Headway over HTTP beside sentence-transformers in process."""

import argparse
import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple, dataclass
from itertools import product
from statistics import median
from typing import TypeVar

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.encoder_loads import (
    EMBEDDER,
    PASSAGES,
    QUERIES,
    RERANKER,
    EncoderClient,
    SearchBesideReindex,
    search_during_reindex,
    seconds,
)
from benchmarks.launches import headway
from benchmarks.locations import SCRATCH
from benchmarks.machine import has_bf16
from benchmarks.process import serving
from headway.checkpoints import EncoderCheckpoint
from headway.device.machine import usable_cores

BATCH_SIZES = (4, 8, 16, 32)
SETTLE_SECONDS = 0.3
"""torch's threads spin for a while after their work, on the cores that the server needs."""

T = TypeVar("T")
Embed = Callable[[list[str]], np.ndarray]


def queries_a_second(embed: Embed) -> float:
    return len(QUERIES) / sum(seconds(embed, [query]) for query in QUERIES)


def passages_a_second(embed: Embed) -> float:
    return len(PASSAGES) / seconds(embed, PASSAGES)


@dataclass(frozen=True)
class Peer:
    """sentence-transformers at one choice of settings."""

    model: SentenceTransformer
    threads: int
    batch_size: int

    def __call__(self, texts: list[str]) -> np.ndarray:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        return self.model.encode(texts, batch_size=self.batch_size)

    def __str__(self) -> str:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{dtype}, threads {self.threads}, batch size {self.batch_size}"


def best_peers() -> tuple[Peer, Peer]:
    """The quickest settings for queries, and for passages."""
    dtypes = ["float32", "bfloat16"] if has_bf16() else ["float32"]
    models = [
        SentenceTransformer(EMBEDDER, device="cpu", model_kwargs={"dtype": dtype})
        for dtype in dtypes
    ]
    for model in models:
        model.encode(PASSAGES[:8])
    cores = usable_cores()
    for_queries = [Peer(model, threads, 1) for model, threads in product(models, {1, cores})]
    for_passages = [Peer(model, cores, size) for model, size in product(models, BATCH_SIZES)]
    return max(for_queries, key=queries_a_second), max(for_passages, key=passages_a_second)


def compare(port: int, rounds: int) -> None:
    print("| | Headway, over HTTP | sentence-transformers | lead | its best settings |")
    print("| --- | ---: | ---: | ---: | --- |")
    for_queries, for_passages = best_peers()
    for title, rate, peer in [
        ("queries/s, one at a time", queries_a_second, for_queries),
        ("passages/s, 256 in a call", passages_a_second, for_passages),
    ]:
        # In turns, so that a slow minute of the machine's does not fall on one side alone.
        pairs = [(served(port, rate), rate(peer)) for _ in range(rounds)]
        ours, theirs = map(median, zip(*pairs, strict=True))
        print(f"| {title} | {ours:,.1f} | {theirs:,.1f} | **{ours / theirs:.2f}x** | {peer} |")
    sample = [*QUERIES[:16], *PASSAGES[:16]]
    cosines = (served(port, lambda embed: embed(sample)) * for_passages(sample)).sum(axis=1)
    print(f"\nThe lowest cosine between the two's vectors is {cosines.min():.6f}.\n")


def served(port: int, measure: Callable[[Embed], T]) -> T:
    time.sleep(SETTLE_SECONDS)
    with closing(EncoderClient(port)) as client:
        client.embed(QUERIES[:1])
        return measure(client.embed)


def contend(port: int, rounds: int) -> None:
    runs = [astuple(search_during_reindex(port)) for _ in range(rounds)]
    typical = SearchBesideReindex(*map(median, zip(*runs, strict=True)))
    idle, busy = typical.idle_search_seconds * 1000, typical.busy_search_seconds * 1000
    alone, beside = typical.reindex_alone, typical.reindex_left_over
    print("| | alone | together | ratio |\n| --- | ---: | ---: | ---: |")
    print(f"| search, median ms | {idle:,.1f} | {busy:,.1f} | **{busy / idle:.2f}x** |")
    title = "re-index, passages/s in the time left over"
    print(f"| {title} | {alone:,.1f} | {beside:,.1f} | **{beside / alone:.0%}** |")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["compare", "contend"])
    options = parser.parse_args()
    for model in (EMBEDDER, RERANKER):
        EncoderCheckpoint.open(model)  # downloads it, since the server runs offline
    port = free_port()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with serving(headway(EMBEDDER, RERANKER), port, SCRATCH / "encoders.log"):
        for part in (compare, contend):
            if options.only in (None, part.__name__):
                part(port, options.rounds)


if __name__ == "__main__":
    main()
