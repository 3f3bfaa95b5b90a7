from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu.packing import Packed

STRIP: int
PANEL: int
GROUP: int
I16_LENGTH: int

def variants() -> list[str]:
    """The builds of the kernels that this CPU can run, best first."""

def quickest_dtype(variant: str, /) -> str:
    """The 16-bit type of weights with which a build multiplies fastest."""

@final
class Decoder:
    """A model's layers over borrowed arrays. Its methods run without the GIL, one at a time.

    A wrong type, shape or index raises ValueError before anything is written.
    """

    def __new__(
        cls,
        *,
        variant: str,
        activation: str,
        threads: int,
        hidden_size: int,
        intermediate_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        pages: int,
        max_rows: int,
        max_context: int,
        norm_eps: float,
        attention_scale: float,
        layers: tuple[dict[str, Any], ...],
        final_norm: NDArray[np.float32] | None,
        head: Packed | None,
    ) -> Decoder: ...
    def run(
        self,
        hidden: NDArray[np.float32],
        starts: NDArray[np.int32],
        counts: NDArray[np.int32],
        reads: NDArray[np.int32],
        pages: NDArray[np.int32],
        first: int,
        end: int,
        pause_word: NDArray[np.int32] | None,
        pause_below: int,
        /,
    ) -> int:
        """Runs layers `first` up to `end` on `hidden` in place. Returns the first that has not run.

        The layer before the head keeps only each sequence's last `reads` rows, at the front.
        """

    def logits(self, out: NDArray[np.float32], hidden: NDArray[np.float32], /) -> None: ...
    def sample(
        self,
        tokens: NDArray[np.int32],
        logits: NDArray[np.float32],
        draws: NDArray[np.float32],
        masks: NDArray[np.uint32] | None = None,
        /,
    ) -> None:
        """Each row of `draws` is temperature, top_k, top_p, min_p and a uniform number. Each
        row of `masks` has a bit for each token that may be drawn.

        Overwrites `logits`. A row that holds NaN or infinity gives the token -1.
        """

@final
class Encoder:
    """As `Decoder`, for layers in which each token attends to its whole sequence.

    A layer lists the parts of an `EncoderLayer` in order: a norm's gain and bias, or a linear map's
    packed weights and its bias.
    """

    def __new__(
        cls,
        *,
        variant: str,
        activation: str,
        threads: int,
        hidden_size: int,
        intermediate_size: int,
        heads: int,
        max_rows: int,
        norm_eps: float,
        layers: tuple[tuple[Packed | NDArray[Any], ...], ...],
        final_gain: NDArray[np.float32],
        final_bias: NDArray[np.float32],
    ) -> Encoder: ...
    def run(
        self,
        hidden: NDArray[np.float32],
        lengths: NDArray[np.int32],
        first_only: bool,
        first: int,
        end: int,
        pause_word: NDArray[np.int32] | None,
        pause_below: int,
        /,
    ) -> int:
        """Runs layers `first` up to `end` on `hidden` in place. Returns the first that has not run.

        With `first_only`, the model's last layer keeps each sequence's first row, at the front.
        """
