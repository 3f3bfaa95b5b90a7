from typing import Any, final

import numpy as np
from numpy.typing import NDArray

STRIP: int
PANEL: int
GROUP: int
SLICE: int
I16_LENGTH: int

def variants() -> list[str]:
    """The builds of the kernels that this CPU can run, best first."""

def encoder_dtype(variant: str, /) -> str:
    """The 16-bit type of an encoder's weights in a build."""

def round_to_int16(
    variant: str,
    data: NDArray[np.uint16],
    scales: NDArray[np.float32],
    terms: NDArray[np.uint32],
    /,
) -> bool:
    """Rounds a packed bfloat16 matrix in place, and fills in each output's scale and term.

    Returns False, and changes nothing, if the build has no product in int16.
    """

def interleave(memory: NDArray[np.uint8], nodes: NDArray[np.int32], /) -> bool:
    """Spreads a mapping's unwritten pages over these NUMA nodes. Returns false if the system
    refuses, or if the process has a policy of its own, as from `numactl`."""

def read_rows(
    out: NDArray[np.uint8], files: NDArray[np.int32], offsets: NDArray[np.int64], /
) -> None:
    """Fills each row of `out` from a file descriptor and an offset. Raises `OSError`."""

@final
class Transformer:
    """A model's layers over borrowed arrays. Its methods run without the GIL, one at a time.

    `CpuModel` builds the dicts. A wrong type, shape or index raises before anything is written.
    """

    def __new__(
        cls,
        variant: str,
        /,
        *,
        threads: int,
        max_rows: int,
        max_context: int,
        hidden_size: int,
        embedding_norm: dict[str, Any] | None,
        layers: tuple[dict[str, Any], ...],
        head: dict[str, Any] | None,
        streams: int = 1,
        per_layer_values: int = 0,
        per_layer_embedding: dict[str, Any] | None = None,
        stateless_tail: int = 0,
        input: dict[str, Any] | None = None,
        threads_of: Transformer | None = None,
    ) -> Transformer:
        """`stateless_tail` counts the last layers that keep no state. They skip unread rows.

        `input` is a draft head's matrix, which makes the stream from a row's other columns.
        """

    def run(
        self,
        hidden: NDArray[np.float32],
        starts: NDArray[np.int32],
        counts: NDArray[np.int32],
        pages: NDArray[np.int32],
        window_pages: NDArray[np.int32] | None,
        read_slots: NDArray[np.int32] | None,
        write_slots: NDArray[np.int32] | None,
        output_rows: NDArray[np.int32] | None,
        first: int,
        end: int,
        pause_word: NDArray[np.int32] | None,
        pause_below: int,
        /,
    ) -> int:
        """Runs layers `first` up to `end` on `hidden` in place. Returns the first that has not run.

        Without `window_pages`, sliding layers use `pages`. With `output_rows`, the last layer keeps
        only those rows, at the front.
        """

    def logits(
        self, out: NDArray[np.float32], hidden: NDArray[np.float32], num_tokens: int = ..., /
    ) -> None:
        """With `num_tokens`, writes only the panels that hold the ids below it."""

    def sample(
        self,
        tokens: NDArray[np.int32],
        logits: NDArray[np.float32],
        samplings: NDArray[np.float32],
        masks: NDArray[np.uint32] | None = None,
        /,
    ) -> None:
        """Each row of `samplings` is temperature, top_k, top_p, min_p and a uniform number. Each
        row of `masks` has a bit for each token that is allowed.

        Overwrites `logits`. A row that holds NaN or infinity gives the token -1.
        """

    def place_threads(self, threads: int, cpus: NDArray[np.int32], /) -> None:
        """Replaces the threads, with at most as many as at first. They stay on `cpus`, if any."""

    def scratch_bytes(self) -> int:
        """The most memory that the kernels take for a step."""
