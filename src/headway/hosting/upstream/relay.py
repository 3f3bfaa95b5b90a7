"""Inside an upstream's replica: bodies go on to the engine in their turn, and replies come back."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json

from headway.hosting.catalogue import listed_id
from headway.hosting.gate import until_deadline
from headway.hosting.upstream.client import UpstreamClient
from headway.hosting.upstream.faults import Faults
from headway.hosting.upstream.gate import Gate
from headway.hosting.upstream.meter import FlightMeter
from headway.hosting.upstream.replies import output_tokens, read_reply
from headway.protocols.parsing import Json, parse_json
from headway.protocols.routes import ROUTES
from headway.scheduling.upstream.bulk_limit import Flight
from headway.telemetry.stats import StatsTable
from headway.urgency import current_urgency

BYTES_A_TOKEN = 4
_OWN_FIELDS = ("priority", "service_tier")
_STREAM_FIELDS = ("stream", "stream_options")
_AWAITED = "the upstream had answered"

Steps = AsyncGenerator[list[Json], None]


class Relay:
    def __init__(self, client: UpstreamClient, gate: Gate, ids: list[str]) -> None:
        self.sheet = StatsTable()
        self._client = client
        self._gate = gate
        self._ids = ids
        self._faults = Faults(client)

    async def respond(self, method: str, raw: bytes) -> bytes:
        """The reply is valid JSON on one line, as a job's output needs, however it was sent."""
        flight, body = self._prepare(method, raw, streams=False)
        meter = self._meter(flight)

        async def send() -> object:
            return read_reply(await self._client.post(ROUTES[method].path, to_json(body)))

        attempt = self._faults.sorting(send, method, body["model"], probes=flight.is_bulk)
        with self._gate.holding(flight):
            async with until_deadline(flight.urgency, _AWAITED):
                reply = await self._gate.first_answer(flight, attempt, meter)
            meter.replied(reply)
            self._gate.finished(flight, output_tokens(reply))
        return to_json(reply, inf_nan_mode="null")

    async def stream(self, method: str, raw: bytes) -> Steps:
        flight, body = self._prepare(method, raw, streams=True)
        num_choices = n if isinstance(n := body.get("n"), int) and n > 1 else 1
        meter = self._meter(flight)

        async def send() -> tuple[list[Json], Steps]:
            steps = self._client.stream(ROUTES[method].path, to_json(body), num_choices)
            return await anext(steps), steps

        with self._gate.holding(flight):
            async with until_deadline(flight.urgency, _AWAITED):
                chunks, steps = await self._gate.first_answer(flight, send, meter)
            tokens = 0  # a chunk is about one, and few streams report their usage
            async with aclosing(steps):
                while chunks:
                    tokens += len(chunks)
                    meter.streamed(chunks)
                    yield chunks
                    async with until_deadline(flight.urgency, _AWAITED):
                        chunks = await anext(steps, [])
            self._gate.finished(flight, tokens)

    def _meter(self, flight: Flight) -> FlightMeter:
        return FlightMeter(self.sheet.row(flight.urgency.tenant, flight.urgency.priority))

    def _prepare(self, method: str, raw: bytes, *, streams: bool) -> tuple[Flight, Json]:
        fields = parse_json(raw)
        assert isinstance(fields, dict), "the server has read the model's name from it"
        unwanted = _OWN_FIELDS + (_STREAM_FIELDS if fields.get("stream") and not streams else ())
        body = {name: value for name, value in fields.items() if name not in unwanted}
        body["model"] = listed_id(body.get("model") or self._ids[0], self._ids)
        kind = method, body["model"]
        return Flight(current_urgency(), kind, len(raw) / BYTES_A_TOKEN, streams), body
