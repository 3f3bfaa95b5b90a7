"""The comparison's loads. Each makes one round on one server."""

import asyncio
import time
import tomllib
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.machine import Limits
from benchmarks.models import DENSE, EXPERTS, prefill_limit, stream_limit
from benchmarks.plan import Load, Model
from headway.bench import workloads
from headway.bench.client import BenchClient, RequestShape, Timing
from headway.bench.results import ContentionRun

Rates = dict[str, float]
"""Tokens a second, by the name of the figure."""

SHAPES = {
    Load.LONE: RequestShape(prompt_tokens=512, output_tokens=48),
    Load.LONG: RequestShape(prompt_tokens=7680, output_tokens=64),
}
SHORT = RequestShape(prompt_tokens=32, output_tokens=32)
CHAT_TOKENS = 160
CHAT_FIGURES = {
    "edit": "editing code in the prompt",
    "passage": "answering from a passage",
    "open": "open chat",
}
_CHATS: dict[str, list[str]] = tomllib.loads(Path(__file__).with_name("real_text.toml").read_text())


async def measure_rates(load: Load, model: Model, client: BenchClient) -> Rates:
    match load:
        case Load.SIXTEEN:
            return {"16 streams": await workloads.sixteen_streams(client.complete, SHORT, count=16)}
        case Load.CHATS:
            chats = ChatClient(client, model)
            return {name: await chats.one_stream(kind) for kind, name in CHAT_FIGURES.items()}
        case Load.SIXTEEN_CHATS:
            return {"16 open chats": await ChatClient(client, model).sixteen_streams()}
        case _:
            shape = SHAPES[load]
            timing = await client.complete(shape)
            return _named(
                shape,
                prefill=shape.prompt_tokens / (timing.first_token - timing.sent),
                stream=(shape.output_tokens - 1) / (timing.last_token - timing.first_token),
            )


async def measure_contention(load: Load, model: Model, client: BenchClient) -> ContentionRun:
    sender = ChatClient(client, model) if load.is_real_text else client
    return await workloads.urgent_beside_bulk(sender.complete)


def highest_rates(load: Load, model: Model, limits: Limits) -> Rates:
    """What a machine with these limits could give, for a load in `SHAPES`."""
    shape = SHAPES[load]
    return _named(
        shape,
        prefill=prefill_limit(model, shape.prompt_tokens, limits),
        stream=stream_limit(model, shape.prompt_tokens + shape.output_tokens // 2, limits),
    )


def _named(shape: RequestShape, *, prefill: float, stream: float) -> Rates:
    prompt = f"{shape.prompt_tokens:,} tokens"
    return {f"one stream after {prompt}": stream, f"prefill of {prompt}": prefill}


@dataclass
class ChatClient:
    """Sends real chats as token ids, so that every server has the same prompts."""

    client: BenchClient
    model: Model

    def __post_init__(self) -> None:
        self._numbers = count(time.time_ns() % 100_000)

    async def one_stream(self, kind: str) -> float:
        """Output tokens a second after the first, over the chats of one kind."""
        replies = [await self._send(text, CHAT_TOKENS) for text in _CHATS[kind]]
        seconds = sum(timing.last_token - timing.first_token for timing, _ in replies)
        return sum(tokens - 1 for _, tokens in replies) / seconds

    async def sixteen_streams(self) -> float:
        """Output tokens a second over the whole run."""
        sends = [self._send(self._numbered("open"), 64) for _ in range(16)]
        timings, tokens = zip(*await asyncio.gather(*sends), strict=True)
        seconds = max(each.last_token for each in timings) - min(each.sent for each in timings)
        return float(sum(tokens) / seconds)

    async def complete(self, shape: RequestShape) -> Timing:
        """In place of a random prompt: a passage for a bulk request, or else an open question."""
        text = self._numbered("passage" if shape.priority > 0 else "open", alternate=False)
        timing, _ = await self._send(text, shape.output_tokens, shape.priority)
        return timing

    def _numbered(self, kind: str, *, alternate: bool = True) -> str:
        """The number keeps the message out of the prefix cache."""
        number, texts = next(self._numbers), _CHATS[kind]
        return f"Message {number}. {texts[number % len(texts) if alternate else 0]}"

    async def _send(self, text: str, max_tokens: int, priority: int = 0) -> tuple[Timing, int]:
        chat = [{"role": "user", "content": text}]
        tokenizer = _tokenizer(EXPERTS if self.model is Model.EXPERTS else DENSE)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return await self.client.generate(prompt, max_tokens, priority)


@cache
def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, local_files_only=True)
