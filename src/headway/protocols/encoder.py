"""All that a wire format needs of an embedder or a reranker, wherever its engine runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.engine.encoders.inputs import Inputs
from headway.exceptions import InvalidRequest
from headway.protocols.parsing import Json
from headway.urgency import Urgency

MAX_INPUTS = 2048
"""The most texts in one request. It is OpenAI's limit, so clients already split at it."""

Outputs = NDArray[np.float32]


class Encoder(Protocol):
    @property
    def input_processor(self) -> EncoderInputProcessor:
        """Tokenises and cuts texts, on the caller's side."""

    async def encode(self, inputs: Inputs, urgency: Urgency) -> Outputs:
        """A row for each sequence: an embedder's vector, or a reranker's logit.

        Cancelling drops what is left of the work.
        """


@dataclass(frozen=True)
class Encoding:
    """A checked request's work for an encoder, and how to word its reply."""

    inputs: Inputs
    urgency: Urgency
    render: Callable[[Outputs], Json]
    """Gives the fields that are the format's own."""

    @property
    def truncated(self) -> int:
        """How many inputs were cut to fit the model."""
        return len(self.inputs.truncated)

    async def whole(self, encoder: Encoder, model: str) -> Json:
        outputs = await encoder.encode(self.inputs, self.urgency)
        tokens = len(self.inputs.tokens)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return self.render(outputs) | {"model": model, "usage": usage}


def check_count(field: str, count: int) -> None:
    if not count:
        raise InvalidRequest(f"{field} must not be empty", field)
    if count > MAX_INPUTS:
        raise InvalidRequest(
            f"{field} must hold at most {MAX_INPUTS} texts; got {count}; split the request", field
        )


def refuse_truncated(field: str, inputs: Inputs, input_processor: EncoderInputProcessor) -> None:
    if inputs.truncated:
        raise InvalidRequest(
            f"{field}[{inputs.truncated[0]}] does not fit in this model's "
            f"{input_processor.max_model_len} tokens, and truncate is false; shorten it, or leave "
            "truncate out",
            field,
        )
