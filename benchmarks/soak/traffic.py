"""Each kind of client. A method sends one request, and checks its answer."""

import asyncio
import json
import random
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx

from benchmarks.soak.app import PASSAGES, PLACES
from benchmarks.soak.outcomes import Refused, WrongAnswer, expect

CHAT = "/v1/chat/completions"
JOB_LINES = 24
BAD_BODIES = [
    b"",
    b"\xff\xfe{",
    b"[" * 5000,
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": -1}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "priority": "soon"}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "guided_regex": "("}',
    json.dumps({"messages": [{"role": "user", "content": "tide " * 5000}]}).encode(),
]


def _chain(links: int, depth: int) -> dict[str, Any]:
    """A schema of references, each nested in arrays."""
    definitions: dict[str, Any] = {str(links): {"type": "null"}}
    for link in range(links):
        schema: dict[str, Any] = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(depth):
            schema = {"type": "array", "items": schema}
        definitions[str(link)] = schema
    return {"$defs": definitions, "$ref": "#/$defs/0"}


COSTLY = [
    {"guided_json": _chain(480, 8)},
    {"guided_regex": "b?" * 30_000},
    {"guided_grammar": "start: t\nt: t t | /[a-z ]/", "n": 64},
    {"prompt": [[1000] * 1000] * 8, "n": 128, "echo": True, "logprobs": 20},
]


def _question(place: str, **fields: object) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"Describe a {place}."}]
    return {"messages": messages, "max_tokens": 32, "temperature": 0, **fields}


def _checked(body: Any) -> Any:
    match body:
        case {"error": {"message": str(message), "type": str(kind), "code": code}}:
            refusal = Refused(code or kind)
            refusal.add_note(message)
            raise refusal
    return body


class Traffic:
    def __init__(self, url: str, rng: random.Random) -> None:
        self._url, self._rng = url, rng
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, and slow to make each time
        self._answers: dict[str, str] = {}

    async def calibrate(self) -> float:
        """Learns the right answers, which load cannot change, and gives chats a second."""
        for place in PLACES:
            self._answers[place] = await self._ask(place)
        started, count = time.perf_counter(), 32
        await asyncio.gather(*(self.chat() for _ in range(count)))
        return count / (time.perf_counter() - started)

    async def chat(self, timeout: float | None = None, priority: str = "normal") -> None:
        place = self._rng.choice(PLACES)
        headers = {"X-Priority": priority} | ({"X-Timeout": str(timeout)} if timeout else {})
        expect(await self._ask(place, headers), self._answers[place])

    async def stream(self, begun: Callable[[], object] = lambda: None) -> None:
        place = self._rng.choice(PLACES)
        async with self._streaming(_question(place, priority="interactive")) as pieces:
            begun()
            expect("".join([piece async for piece in pieces]), self._answers[place])

    async def novel_prompt(self) -> None:
        """It evicts from the prefix cache, and takes pages from worse requests."""
        prompt = self._rng.choices(range(1000, 30000), k=self._rng.randint(16, 400))
        body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True}
        usage = (await self.request("POST", "/v1/completions", json=body))["usage"]
        expect((usage["prompt_tokens"], usage["completion_tokens"]), (len(prompt), 8))

    async def leave(self) -> None:
        """Reads a little, perhaps stays on without reading, and goes."""
        place = self._rng.choice(PLACES)
        async with self._streaming(_question(place, max_tokens=300, ignore_eos=True)) as pieces:
            text = "".join([await anext(pieces) for _ in range(self._rng.randint(0, 8))])
            expect(text, self._answers[place][: len(text)])
            await asyncio.sleep(self._rng.choice([0, 0, 0, 10]))

    async def bad_request(self) -> None:
        await self.request("POST", CHAT, content=(body := self._rng.choice(BAD_BODIES)))
        raise WrongAnswer(f"{body!r:.100} was accepted")

    async def shaped(self) -> None:
        """Its grammar must work, whatever becomes of others' grammars."""
        place = self._rng.choice(PLACES)
        reply = await self.request("POST", CHAT, json=_question(place, guided_choice=[place]))
        expect(reply["choices"][0]["message"]["content"], place)

    async def costly_request(self) -> None:
        """It may be answered or refused, but must harm nobody else."""
        body = {"prompt": "Hi", "max_tokens": 4, "priority": "bulk"} | self._rng.choice(COSTLY)
        await self.request("POST", "/v1/completions", json=body)
        await asyncio.sleep(5)

    async def search(self) -> None:
        place, passage = self._rng.choice(list(zip(PLACES, PASSAGES, strict=True)))
        query = {"q": f"When does the {place} open?"}
        expect(await self.request("GET", "/search", params=query), passage)

    async def tasks(self) -> None:
        count = self._rng.randint(1, 50)
        headers = {"X-Priority": self._rng.choice(["interactive", "normal", "bulk"])}
        total = await self.request("GET", "/squares", params={"count": count}, headers=headers)
        expect(total, 2 * sum(n * n for n in range(count)))

    async def submit(self, places: dict[str, str]) -> tuple[Any, Any]:
        """Starts a job that asks of each place under its id. Gives the input file and the batch."""
        lines = [{"custom_id": id, "url": CHAT, "body": _question(p)} for id, p in places.items()]
        upload = {"file": ("job.jsonl", "\n".join(map(json.dumps, lines)))}
        file = await self.request("POST", "/v1/files", files=upload, data={"purpose": "batch"})
        order = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
        return file, await self.request("POST", "/v1/batches", json=order)

    async def ended(self, batch: Any) -> Any:
        while batch["status"] in ("validating", "in_progress", "finalizing", "cancelling"):
            await asyncio.sleep(1)
            batch = await self.request("GET", f"/v1/batches/{batch['id']}")
        return batch

    async def job(self) -> None:
        places = {str(n): self._rng.choice(PLACES) for n in range(JOB_LINES)}
        file, batch = await self.submit(places)
        batch = await self.ended(batch)
        expect(batch["request_counts"], {"total": JOB_LINES, "completed": JOB_LINES, "failed": 0})
        async with self._http() as http:
            output = await http.get(f"/v1/files/{batch['output_file_id']}/content")
        answers = [
            (each["custom_id"], each["response"]["body"]["choices"][0]["message"]["content"])
            for each in map(json.loads, output.content.splitlines())
        ]
        expect(sorted(answers), sorted((id, self._answers[p]) for id, p in places.items()))
        for id in (file["id"], batch["output_file_id"]):
            await self.request("DELETE", f"/v1/files/{id}")

    async def request(self, method: str, path: str, **options: Any) -> Any:
        async with self._http() as http:
            return _json(await http.request(method, path, **options))

    async def _ask(self, place: str, headers: dict[str, str] | None = None) -> str:
        reply = await self.request("POST", CHAT, json=_question(place), headers=headers)
        return reply["choices"][0]["message"]["content"]

    @asynccontextmanager
    async def _streaming(self, body: dict[str, Any]) -> AsyncIterator[AsyncIterator[str]]:
        async def pieces() -> AsyncIterator[str]:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    yield _checked(json.loads(line[6:]))["choices"][0]["delta"].get("content") or ""

        async with (
            self._http() as http,
            http.stream("POST", CHAT, json=body | {"stream": True}) as reply,
        ):
            if reply.is_error:
                await reply.aread()
                _json(reply)
            yield pieces()

    def _http(self) -> httpx.AsyncClient:
        """One for each request, since a pool of a thousand connections is slow."""
        return httpx.AsyncClient(
            base_url=self._url, verify=self._tls, timeout=None, trust_env=False
        )


def _json(reply: httpx.Response) -> Any:
    is_json = reply.headers.get("content-type") == "application/json"
    body = _checked(reply.json()) if is_json else None
    reply.raise_for_status()
    return body
