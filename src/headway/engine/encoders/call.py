"""One call's sequences on their way through an encoder."""

from concurrent.futures import Future
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from headway.engine.encoders.inputs import Inputs
from headway.exceptions import EngineError
from headway.scheduling.tokens.batcher import BatcherRequest
from headway.telemetry.stats import Stopwatch
from headway.urgency import Urgency


class EncoderCall(BatcherRequest):
    def __init__(self, inputs: Inputs, urgency: Urgency, watch: Stopwatch | None = None) -> None:
        super().__init__(urgency, inputs.lengths.tolist())
        self.reply = Future[NDArray[np.float32]]()
        # From here on a caller cannot cancel the future, so the engine can always settle it.
        self.reply.set_running_or_notify_cancel()
        self.watch = watch or Stopwatch()
        self.turn_clock = 0.0
        """The meter's own note."""
        self._inputs = inputs
        self._starts = [0, *accumulate(self.lengths)]
        self._outputs: list[NDArray[np.float32]] = []

    def part(self, span: range) -> Inputs:
        rows = slice(self._starts[span.start], self._starts[span.stop])
        inputs = self._inputs
        lengths = inputs.lengths[span.start : span.stop]
        return Inputs(inputs.tokens[rows], inputs.segments[rows], lengths)

    def take(self, outputs: NDArray[np.float32]) -> None:
        """Takes the rows of its next sequences."""
        self._outputs.append(outputs)

    def finish(self) -> None:
        outputs = np.concatenate(self._outputs)
        if np.isfinite(outputs).all():
            self.reply.set_result(outputs)
        else:
            self.reply.set_exception(
                EngineError("the model's output held NaN or infinity; its weights may be damaged")
            )
