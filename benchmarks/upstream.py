"""`python -m benchmarks.upstream`: chat during a job on llama.cpp, straight and through Headway."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Annotated, Any

import httpx
import typer
import uvloop

from benchmarks.launches import headway, llama_cpp
from benchmarks.locations import LLAMA_CPP, MODEL, SCRATCH
from benchmarks.process import serving
from headway.bench import workloads
from headway.bench.client import PROMPT_TOKEN_IDS, BenchClient
from headway.exceptions import HeadwayError

ENDPOINT = "/v1/completions"
ENGINE_PORT, HEADWAY_PORT = 8300, 8301
POLL_SECONDS = 0.25

Job = Callable[[str, int], Awaitable[None]]


def main(
    flags: Annotated[str, typer.Option(help="llama-server's.")] = "-np 16 -fa on",
    lines: Annotated[int, typer.Option(min=1, help="Requests in the job.")] = 32,
    gap: Annotated[float, typer.Option(help="Between chats, in idle chats.")] = workloads.GAP,
) -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    launch = llama_cpp(LLAMA_CPP / "f16.gguf", "--ctx-size 32768", flags, "--alias", MODEL)
    with serving(launch, ENGINE_PORT, SCRATCH / "upstream-engine.log") as engine:
        uvloop.run(workloads.warm_up(BenchClient(engine.url).complete))
        idle = uvloop.run(_idle(engine.url))
        print(f"{launch.settings}: an idle chat takes {idle:.2f} s")
        straight = uvloop.run(_contend(engine.url, _straight, lines, gap * idle))
        _report("straight", *straight, idle)
        with _headway(engine.url) as url:
            alone = uvloop.run(_timed(_batch(url, lines)))
            print(f"the job alone, through Headway: {alone:.1f} s")
            through = uvloop.run(_contend(url, _batch, lines, gap * idle))
            _report("through Headway", *through, idle)
    (chats, seconds), (slow_chats, straight_seconds) = through, straight
    best = min(alone, straight_seconds - len(slow_chats) * idle)
    print(
        f"chat is {median(slow_chats) / median(chats):.1f}x sooner; the job runs at "
        f"{best / seconds:.0%} of its best speed, and {(best + len(chats) * idle) / seconds:.0%} "
        "of bulk is kept"
    )


@contextmanager
def _headway(upstream: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as data:
        launch = headway(f"--upstream={upstream}", f"--data-dir={data}")
        with serving(launch, HEADWAY_PORT, SCRATCH / "upstream-headway.log") as server:
            yield server.url


async def _idle(url: str) -> float:
    client = BenchClient(url, model=MODEL)
    return median([await _chat(client) for _ in range(workloads.IDLE_REQUESTS)])


async def _chat(client: BenchClient) -> float:
    timing = await client.complete(workloads.URGENT)
    return timing.last_token - timing.sent


async def _contend(url: str, send: Job, lines: int, gap: float) -> tuple[list[float], float]:
    """The seconds of each chat, and of the job."""
    client, chats = BenchClient(url, model=MODEL), []
    job = asyncio.create_task(_timed(send(url, lines)))
    while not (await asyncio.wait([job], timeout=gap))[0]:
        chats.append(await _chat(client))
    return chats, job.result()


def _report(title: str, chats: list[float], seconds: float, idle: float) -> None:
    print(
        f"{title}: {len(chats)} chats, median {median(chats):.2f} s ({median(chats) / idle:.1f}x "
        f"idle), slowest {max(chats):.2f} s; the job took {seconds:.1f} s"
    )


async def _timed(work: Awaitable[None]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def _bulk_body() -> dict[str, Any]:
    return {
        "model": MODEL,
        "prompt": random.choices(PROMPT_TOKEN_IDS, k=workloads.BULK.prompt_tokens),
        "max_tokens": workloads.BULK.output_tokens,
        "temperature": 0,
        "ignore_eos": True,
    }


async def _straight(url: str, lines: int) -> None:
    async with _http(url) as http:
        posts = [http.post(ENDPOINT, json=_bulk_body()) for _ in range(lines)]
        _check([reply.json() for reply in await asyncio.gather(*posts)], lines)


async def _batch(url: str, lines: int) -> None:
    line = {"method": "POST", "url": ENDPOINT}
    text = "".join(
        json.dumps({"custom_id": str(n), **line, "body": _bulk_body()}) + "\n" for n in range(lines)
    )
    async with _http(url) as http:
        upload = {"files": {"file": ("job.jsonl", text)}, "data": {"purpose": "batch"}}
        file = (await http.post("/v1/files", **upload)).json()
        order = {"input_file_id": file["id"], "endpoint": ENDPOINT, "completion_window": "24h"}
        batch = (await http.post("/v1/batches", json=order)).json()
        while batch["status"] not in ("completed", "failed"):
            await asyncio.sleep(POLL_SECONDS)
            batch = (await http.get(f"/v1/batches/{batch['id']}")).json()
        output = await http.get(f"/v1/files/{batch['output_file_id']}/content")
    results = map(json.loads, output.raise_for_status().content.splitlines())
    _check([result["response"]["body"] for result in results], lines)


def _http(url: str) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False)


def _check(replies: list[Any], lines: int) -> None:
    made = sum(reply.get("usage", {}).get("completion_tokens", 0) for reply in replies)
    if made != lines * workloads.BULK.output_tokens:
        raise HeadwayError(f"the job's {lines} requests made only {made} tokens")


if __name__ == "__main__":
    typer.run(main)
