"""Lets any replica continue a stream, from the resume records that its reader has kept."""

from collections.abc import Sequence
from dataclasses import replace

from headway.engine.messages import Delta, FinishReason
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer

_Start = tuple[tuple[str, str, int], tuple[int, ...]]
"""The reply's identity, and the seed of each request."""
_SavedDelta = tuple[int, int | None, str, int, FinishReason | None, str | None]
"""The request's position, then the token, text, cached tokens, finish reason and stop string.
The position stands for the request's id, which differs from one attempt to the next."""

ResumeRecord = tuple[_Start | None, tuple[_SavedDelta, ...]]
"""The deltas behind one item of a stream. Only the first record has a start. It holds built-in
values only, so that it needs no pickle of its own, and its reader imports no engine."""


class ResumeRecorder:
    """Starts a renderer where a stream's records end, and writes the records that follow."""

    def __init__(self, renderer: ReplyRenderer, model: str, past: Sequence[ResumeRecord]) -> None:
        self.requests = renderer.requests
        """What is left for the engine to generate."""
        self._positions = {request.id: n for n, request in enumerate(renderer.requests)}
        self._deltas: list[_SavedDelta] = []
        self._start: _Start | None = None
        if past and (start := past[0][0]):
            self._replay(renderer, start, [delta for _, deltas in past for delta in deltas])
        else:
            renderer.start(identity := ReplyIdentity.new(model))
            seeds = tuple(request.sampling.seed for request in renderer.requests)
            self._start = (identity.model, identity.id, identity.created), seeds

    def add(self, deltas: Sequence[Delta]) -> None:
        for d in deltas:
            position = self._positions[d.request_id]
            self._deltas.append(
                (position, d.token, d.text, d.cached_tokens, d.finish_reason, d.stop_string)
            )

    def take_record(self) -> ResumeRecord:
        record = self._start, tuple(self._deltas)
        self._start, self._deltas = None, []
        return record

    def _replay(self, renderer: ReplyRenderer, start: _Start, saved: list[_SavedDelta]) -> None:
        (identity, seeds), requests = start, renderer.requests
        deltas = []
        outputs: dict[int, list[int]] = {n: [] for n in range(len(requests))}  # of the unfinished
        for n, token, text, cached, reason, stop in saved:
            delta = Delta(requests[n].id, token, text, cached_tokens=cached)
            delta.finish_reason, delta.stop_string = reason, stop
            deltas.append(delta)
            if reason:
                del outputs[n]
            elif token is not None:
                outputs[n].append(token)
        renderer.start(ReplyIdentity(*identity))
        renderer.chunks(deltas)  # restores its offsets and usage; the reader has these chunks
        self.requests = [
            replace(
                requests[n], sampling=replace(requests[n].sampling, seed=seeds[n]), output=output
            )
            for n, output in outputs.items()
        ]
