"""`python -m benchmarks.schemas`: what a JSON Schema costs its own streams, and others."""

import asyncio
import time
from itertools import count, pairwise
from statistics import median
from typing import Annotated, Any

import httpx
import typer
import uvloop

from benchmarks.launches import headway
from benchmarks.locations import MODEL, SCRATCH
from benchmarks.process import serving

Json = dict[str, Any]

STREAMS, TOKENS = 16, 128
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "role": {"enum": ["pilot", "cook", "engineer"]},
        "skills": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "skills"],
    "additionalProperties": False,
}
CREW = {"type": "array", "items": PERSON, "minItems": 50}
"""Too long to end within a run, so that both sides make the same number of tokens."""

_serials = count()


def main(repeats: Annotated[int, typer.Option(min=1, help="Runs of each load.")] = 7) -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with serving(headway(MODEL), 8300, SCRATCH / "schemas.log") as server:
        uvloop.run(_measure(server.url, repeats))


async def _measure(url: str, repeats: int) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=None) as http:
        await _rate(http, CREW)
        runs = [(await _rate(http, None), await _rate(http, CREW)) for _ in range(repeats)]
        free, shaped = map(median, zip(*runs, strict=True))
        ratio = median(shaped / free for free, shaped in runs)
        print(f"{STREAMS} streams: {shaped:.0f} tokens/s against {free:.0f}, {ratio:.0%}")

        compiles = [await _beside_a_compile(http) for _ in range(repeats)]
        seconds, step, before, longest = (1000 * median(e) for e in zip(*compiles, strict=True))
        print(
            f"a large schema is answered in {seconds:.0f} ms; another stream's step of "
            f"{step:.1f} ms takes at most {longest:.1f} ms meanwhile, and {before:.1f} ms before"
        )


async def _rate(http: httpx.AsyncClient, schema: Json | None) -> float:
    started = time.perf_counter()
    streams = await asyncio.gather(*(_stream(http, schema, TOKENS) for _ in range(STREAMS)))
    return sum(map(len, streams)) / (time.perf_counter() - started)


async def _beside_a_compile(http: httpx.AsyncClient) -> tuple[float, ...]:
    """Seconds for the request, and the other stream's usual, longest earlier and longest gaps."""
    serial = next(_serials)
    fields = {f"field_{serial}_{n}": PERSON for n in range(400)}  # 120 kB, and never cached
    other = asyncio.create_task(_stream(http, None, TOKENS))
    await asyncio.sleep(0.5)
    started = time.perf_counter()
    (ended,) = await _stream(http, {"type": "object", "properties": fields}, 1)
    gaps = list(pairwise(await other))
    during = [b - a for a, b in gaps if b > started and a < ended]
    before = [b - a for a, b in gaps if b < started][-len(during) :]
    return ended - started, median(before), max(before), max(during)


async def _stream(http: httpx.AsyncClient, schema: Json | None, tokens: int) -> list[float]:
    """When each token came."""
    body = {"prompt": "The crew, as JSON:", "max_tokens": tokens, "seed": next(_serials)}
    body |= {"guided_json": schema, "ignore_eos": True, "stream": True}
    async with http.stream("POST", "/v1/completions", json=body) as reply:
        reply.raise_for_status()
        return [time.perf_counter() async for line in reply.aiter_lines() if line[6:7] == "{"]


if __name__ == "__main__":
    typer.run(main)
