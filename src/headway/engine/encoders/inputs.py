"""What an input processor sends to an encoder."""

from dataclasses import dataclass

from headway.backends.interface import Indices


@dataclass(frozen=True, slots=True, eq=False)
class Inputs:
    """Whole sequences, one after another with no padding."""

    tokens: Indices  # (rows,)
    segments: Indices  # (rows,) which text of a pair each token is from, as the model counts
    lengths: Indices  # (sequences,)
    truncated: tuple[int, ...] = ()
    """The sequences that were cut to fit."""
