"""A coding agent's requests, as Claude Code sends them, and the bulk job that runs beside them."""

import asyncio
import json
import random
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from headway.bench.client import PROMPT_TOKEN_IDS, BenchClient, TimedReply, exchange, read_timing
from headway.bench.workloads import BULK, JOB_REQUESTS
from headway.exceptions import HeadwayError
from headway.protocols.sse import EventParser

Json = dict[str, Any]

CONVERSATION = Path(__file__).parent / "agent_conversation"
TOOL_SECONDS = 1.0
"""The pause before each turn, in which an agent would run its tool."""
JOB_SLOTS = 4
"""How many of llama.cpp's slots the job keeps to. They follow the agent's, which is the first."""


class TurnTiming(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def agent_requests() -> Iterator[Json]:
    """The body of each turn's request to `/v1/messages`, without its model.

    Each asks for one token, so the reply's end is the instant of that token on any server. The
    first event would not do: one server opens its stream early, and parsers hold back a call.
    """
    system = (CONVERSATION / "system.md").read_text()
    tools = [
        {"name": name, "description": tool.pop("description"), "input_schema": _closed(tool)}
        for name, tool in _read("tools.toml").items()
    ]
    messages: list[Json] = []
    for number, turn in enumerate(_read("turns.toml")["turns"]):
        messages = [*messages, *_messages(turn, f"toolu_{number:02}")]
        # llama.cpp knows this spelling, and keeps its cache although `cch` changes.
        billing = f"x-anthropic-billing-header: cc_version=2.1.0; cch={number:05x};"
        yield {
            "system": [_text(billing), _text(system)],
            "tools": tools,
            "messages": messages,
            "max_tokens": 1,
            "stream": True,
        }


async def replay(requests: Sequence[Json], *urls: str) -> list[list[TurnTiming]]:
    """Each server's timings. The servers take turns, so that drift touches all alike."""
    timings: list[list[TurnTiming]] = [[] for _ in urls]
    for request in requests:
        for url, own in zip(urls, timings, strict=True):
            model = await BenchClient(url).model()
            await asyncio.sleep(TOOL_SECONDS)
            own.append(_read_turn(await _post(f"{url}/v1/messages", request | {"model": model})))
    return timings


async def replay_beside_job(requests: Sequence[Json], url: str) -> list[TurnTiming]:
    """The job has `JOB_REQUESTS` under way from before the first turn until after the last."""
    model = await BenchClient(url).model()
    async with asyncio.TaskGroup() as group:
        slots = (1 + n % JOB_SLOTS for n in range(JOB_REQUESTS))
        job = [group.create_task(_send_bulk(url, model, slot)) for slot in slots]
        [timings] = await replay(requests, url)
        for sender in job:
            sender.cancel()
    return timings


async def _send_bulk(url: str, model: str, slot: int) -> None:
    while True:
        body = {
            "model": model,
            "prompt": random.choices(PROMPT_TOKEN_IDS, k=BULK.prompt_tokens),
            "max_tokens": BULK.output_tokens,
            "priority": BULK.priority,  # for Headway
            "id_slot": slot,  # for llama.cpp
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = await _post(f"{url}/v1/completions", body)
        read_timing(reply, BULK.prompt_tokens, BULK.output_tokens)


async def _post(url: str, body: Json) -> TimedReply:
    headers = {"Content-Type": "application/json"}
    reply = await exchange("POST", httpx.URL(url), headers, json.dumps(body).encode())
    if reply.status != httpx.codes.OK:
        raise HeadwayError(f"{url} answered {reply.status}: {reply.body[:500]!r}")
    return reply


def _read_turn(reply: TimedReply) -> TurnTiming:
    usage: Json = {}
    for data, _ in EventParser().feed(reply.body):
        event = json.loads(data)
        usage |= event.get("message", event).get("usage", {})
    if usage.get("output_tokens") != 1:
        raise HeadwayError(f"expected a reply of one token; got {reply.body[-500:]!r}")
    cached = usage["cache_read_input_tokens"]
    return TurnTiming(reply.pieces[-1].arrived - reply.sent, usage["input_tokens"] + cached, cached)


def _read(name: str) -> Json:
    return tomllib.loads((CONVERSATION / name).read_text())


def _closed(schema: Json) -> Json:
    return {"type": "object", **schema, "additionalProperties": False}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _messages(turn: Json, call_id: str) -> list[Json]:
    said = [_text(turn["says"])] if "says" in turn else []
    if "tool" in turn:
        said.append(
            {"type": "tool_use", "id": call_id, "name": turn["tool"], "input": turn["input"]}
        )
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": turn["result"]}
    else:
        answer = _text(turn["user"])
    messages = [{"role": "assistant", "content": said}, {"role": "user", "content": [answer]}]
    return [message for message in messages if message["content"]]
