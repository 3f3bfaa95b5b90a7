"""Lets any replica take over a stream, from notes that its reader has kept."""

import pickle
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from headway.engine.messages import Delta, Request
from headway.protocols.parsing import Json
from headway.protocols.renderer import LanguageModel, Reply, ReplyIdentity

ResumeRecord = bytes
"""One step's deltas, and in the first step all that was chosen at random or by the clock. It is
pickled here, so that its keeper needs none of the engine's types."""


async def resumable_chunks(
    reply: Reply, engine: LanguageModel, model: str, notes: Sequence[ResumeRecord]
) -> AsyncGenerator[tuple[list[Json], ResumeRecord], None]:
    """Yields the chunks that come after those of `notes`, a step at a time."""
    steps = [pickle.loads(note) for note in notes]
    if steps and not steps[-1][1]:
        return  # the usage had been sent, which comes last and has no deltas
    stamp, seeds = steps[0][0] if steps else (ReplyIdentity.new(model), None)
    replay = _Replay(engine, seeds, [entry for _, entries in steps for entry in entries])
    is_first = not steps
    async with aclosing(reply.chunks(replay, stamp)) as rendered:
        if steps:
            await anext(rendered)  # rendering the past restores offsets and usage
        async for chunks in rendered:
            if chunks:
                start = (stamp, replay.seeds) if is_first else None
                latest, replay.latest, is_first = replay.latest, [], False
                yield chunks, pickle.dumps((start, latest))


class _Replay:
    """An engine that first gives the deltas that another gave, and then goes on from them.

    Deltas are kept with their request's position, since ids differ from one attempt to the next.
    """

    def __init__(
        self, engine: LanguageModel, seeds: list[int] | None, past: list[tuple[int, Delta]]
    ) -> None:
        self.seeds = seeds
        self.latest: list[tuple[int, Delta]] = []
        self._engine = engine
        self._past = past

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Delta], None]:
        positions = {request.id: position for position, request in enumerate(requests)}
        if self.seeds is None:
            self.seeds = [request.sampling.seed for request in requests]
        else:
            yield [replace(delta, request_id=requests[n].id) for n, delta in self._past]
            requests = self._unfinished(requests, self.seeds)
        if not requests:
            return
        async with aclosing(self._engine.generate(requests)) as arrivals:
            async for deltas in arrivals:
                self.latest += [(positions[delta.request_id], delta) for delta in deltas]
                yield deltas

    def _unfinished(self, requests: Sequence[Request], seeds: list[int]) -> list[Request]:
        outputs: dict[int, list[int]] = {position: [] for position in range(len(requests))}
        for position, delta in self._past:
            if delta.is_last:
                del outputs[position]
            elif delta.token is not None:
                outputs[position].append(delta.token)
        return [
            replace(
                requests[n], sampling=replace(requests[n].sampling, seed=seeds[n]), output=output
            )
            for n, output in outputs.items()
        ]
