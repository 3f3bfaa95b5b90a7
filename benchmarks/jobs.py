"""`python -m benchmarks.jobs`: what a batch job costs, itself and the chat beside it."""

import asyncio
import json
import random
import re
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import httpx
import typer
import uvloop

from benchmarks.launches import NO_DRAFTS, headway
from benchmarks.locations import MODEL, SCRATCH
from benchmarks.process import serving
from headway.bench import workloads
from headway.bench.client import PROMPT_TOKEN_IDS, BenchClient, exchange

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
COMPLETIONS, EMBEDDINGS = "/v1/completions", "/v1/embeddings"
WORDS = ["tide", "moon", "harbour", "wave", "shore", "current", "salt", "wind", "sail", "deep"]

Json = dict[str, Any]


def main(repeats: Annotated[int, typer.Option(min=1, help="Runs of each load.")] = 3) -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        launch = headway(MODEL, EMBEDDER, NO_DRAFTS, "--data-dir", folder)
        with serving(launch, 8300, SCRATCH / "jobs.log") as server:
            uvloop.run(_Bench(server.url, server.root.pid, Path(folder) / "input").run(repeats))


def _completion() -> Json:
    prompt = random.choices(PROMPT_TOKEN_IDS, k=32)
    return {"model": MODEL, "prompt": prompt, "max_tokens": 16, "ignore_eos": True}


def _embedding() -> Json:
    return {"model": EMBEDDER, "input": " ".join(random.choices(WORDS, k=16))}


class _Bench:
    def __init__(self, url: str, pid: int, input: Path) -> None:
        self._url = httpx.URL(url)
        self._status = Path(f"/proc/{pid}/status")
        self._input = input
        self._client = BenchClient(url, model=MODEL)

    async def run(self, repeats: int) -> None:
        await workloads.warm_up(self._client.complete)
        await self._accepting()
        await self._throughput("completions", COMPLETIONS, _completion, 192, repeats)
        await self._throughput("embeddings", EMBEDDINGS, _embedding, 2000, repeats)
        self._write(_completion() for _ in range(5000))
        job = await self._until(await self._submit(COMPLETIONS), "in_progress")
        during = await self._chat_beside(asyncio.sleep(20), gap=2)
        await self._cancel(job)
        print(f"chat during a job: {during / await self._chat_beside(asyncio.sleep(10), 2):.2f}x")

    async def _throughput(
        self, title: str, endpoint: str, body: Callable[[], Json], count: int, repeats: int
    ) -> None:
        slots, ratios = asyncio.Semaphore(128), []

        async def send(each: Json) -> None:
            async with slots:
                await self._call("POST", endpoint, each | {"priority": "bulk"})

        for _ in range(repeats):
            bodies = [body() for _ in range(count)]
            direct = await _seconds(asyncio.gather(*map(send, bodies)))
            self._write(body() for _ in range(count))
            started = time.perf_counter()
            await self._until(await self._submit(endpoint), "completed")
            ratios.append(direct / (time.perf_counter() - started))
        each = ", ".join(f"{ratio:.0%}" for ratio in ratios)
        print(f"{title}: {median(ratios):.0%} of direct ({each}; {count / direct:.0f} lines/s)")

    async def _accepting(self) -> None:
        """From the upload's start until the batch is in progress."""
        before = self._megabytes("VmRSS")
        for count, size in ((50_000, 4000), (50_000, 400), (500_000, 400)):
            texts = (f"{random.random()} {'tide ' * (size // 5 - 24)}" for _ in range(count))
            self._write({"model": MODEL, "prompt": text} for text in texts)
            seconds = await _seconds(accepted := asyncio.create_task(self._accept()))
            await self._cancel(accepted.result())
            print(
                f"{count:,} lines, {self._input.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, "
                f"{self._megabytes('VmHWM') - before:.0f} MB more at the peak"
            )
            if size == 4000:
                idle = await self._chat_beside(asyncio.sleep(8), gap=0)
                started, accepted = time.perf_counter(), asyncio.create_task(self._accept())
                during, seconds = (
                    await self._chat_beside(accepted, 0),
                    time.perf_counter() - started,
                )
                await self._cancel(accepted.result())
                print(f"  beside unbroken chat: {seconds:.0f} s, and chat {during / idle:.2f}x")

    async def _chat_beside(self, work: Awaitable[object], gap: float) -> float:
        """The median seconds of a request. `gap` is a multiple of that."""
        task, times = asyncio.ensure_future(work), []
        while not task.done():
            times.append(await _seconds(self._client.complete(workloads.URGENT)))
            await asyncio.sleep(gap * times[-1])
        return median(times)

    def _write(self, bodies: Iterable[Json]) -> None:
        with self._input.open("w") as file:
            for number, body in enumerate(bodies):
                print(json.dumps({"custom_id": str(number), "body": body}), file=file)

    async def _submit(self, endpoint: str) -> Json:
        """Another process uploads, or it would hold up this one's clock."""
        form = "-F", "purpose=batch", "-F", f"file=@{self._input}"
        curl = await asyncio.create_subprocess_exec(
            "curl", "-sS", *form, str(self._url.join("/v1/files")), stdout=asyncio.subprocess.PIPE
        )
        id = json.loads((await curl.communicate())[0])["id"]
        return await self._call("POST", "/v1/batches", {"input_file_id": id, "endpoint": endpoint})

    async def _accept(self) -> Json:
        return await self._until(await self._submit(COMPLETIONS), "in_progress")

    async def _cancel(self, job: Json) -> None:
        await self._until(await self._call("POST", f"/v1/batches/{job['id']}/cancel"), "cancelled")

    async def _until(self, job: Json, status: str) -> Json:
        while job["status"] != status:
            assert job["status"] not in ("failed", "completed"), job
            await asyncio.sleep(0.05)
            job = await self._call("GET", f"/v1/batches/{job['id']}")
        return job

    async def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        raw = json.dumps(body).encode() if body else b""
        reply = await exchange(method, self._url.join(path), {}, raw)
        assert reply.status == 200, reply.body
        return json.loads(reply.body)

    def _megabytes(self, field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", self._status.read_text())[0]) * 1024 / 1e6


async def _seconds(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


if __name__ == "__main__":
    typer.run(main)
