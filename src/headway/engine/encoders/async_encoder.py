"""An encoder on a thread of its own, for callers on an event loop."""

import asyncio
import logging
import os
import threading
import time

import numpy as np
from numpy.typing import NDArray

from headway.checkpoints import EncoderCheckpoint
from headway.device.turn import SoleTurn, Turn
from headway.engine.encoders.core import EncoderCall, EncoderCore
from headway.engine.encoders.input_processor import EncoderInputProcessor, EncoderInputs
from headway.engine.encoders.loading import create_backend
from headway.exceptions import DeadlineExceeded, InvalidRequest
from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.batcher import Batcher
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.telemetry.stats import Stopwatch
from headway.urgency import Urgency

logger = logging.getLogger("headway.encoders.async_encoder")

_DEADLINE_MESSAGE = "the deadline passed before the inputs were encoded"


class AsyncEncoder:
    """An embedder or a reranker, whose `EncoderCore` is stepped by a thread that it starts."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        turn: Turn | None = None,
        max_model_len: int | None = None,
        device: str = "cpu",
        int8: bool = False,
        starvation_seconds: float = SchedulerPolicy.starvation_seconds,
        starvation_share: float = SchedulerPolicy.starvation_share,
    ) -> None:
        """Loads the model, which blocks. Raises a `HeadwayError` whose one line names the cause.

        `max_model_len` can lower the checkpoint's own limit. `device` is "cpu", "cuda" or "cuda:N".
        `int8` is for the CPU.
        """
        checkpoint = EncoderCheckpoint.open(model)
        self.input_processor = input_processor = EncoderInputProcessor(checkpoint, max_model_len)
        backend = create_backend(checkpoint, input_processor.max_model_len, device, int8=int8)
        kind, max_len = input_processor.kind, input_processor.max_model_len
        self.description = f"{backend.description}, {kind}, up to {max_len:,} tokens"
        starvation = Starvation(starvation_seconds, starvation_share)
        batcher = Batcher[EncoderCall](backend.batch_tokens, starvation)
        self._core = EncoderCore(backend, batcher, turn or SoleTurn())
        self.meter = self._core.meter
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="headway-encoder", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._core.stopped is None

    async def encode(
        self, inputs: EncoderInputs, urgency: Urgency, stopwatch: Stopwatch | None = None
    ) -> NDArray[np.float32]:
        """A row for each sequence: an embedder's vector, or a reranker's logit.

        Raises `DeadlineExceeded` or `EngineError`. Cancelling drops what is left.
        """
        seconds = None if urgency.deadline is None else urgency.deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            raise DeadlineExceeded(_DEADLINE_MESSAGE)
        if not len(inputs.lengths):
            return np.empty((0, self.input_processor.dimensions), np.float32)
        call = EncoderCall(inputs, urgency, stopwatch)
        # Inputs that were tokenised for another model could otherwise fail a whole batch.
        if max(call.lengths) > self.input_processor.max_model_len:
            raise InvalidRequest(
                f"a sequence must have at most {self.input_processor.max_model_len} tokens; "
                f"got {max(call.lengths)}"
            )
        self._core.submit(call)
        self._wake.set()
        try:
            # Enforced here, since the engine's thread may be waiting for the device.
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(call.reply)
        except TimeoutError:
            raise DeadlineExceeded(_DEADLINE_MESSAGE) from None
        finally:
            if not call.reply.done():
                self._core.cancel(call)

    def close(self) -> None:
        """Stops the engine after its current batch. Unfinished calls get an `EngineError`."""
        self._core.stop("the engine has been shut down")
        self._wake.set()
        self._thread.join()

    def _run_loop(self) -> None:
        try:
            while self.healthy:
                if not self._core.step():
                    self._wake.wait()
                    self._wake.clear()
        except Exception as error:
            logger.exception("The encoder failed")
            self._core.stop(f"the engine failed: {error!r}")
