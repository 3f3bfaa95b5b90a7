"""A batch as the kernels see it."""

from dataclasses import dataclass

from torch import Tensor

PAGE_SIZE = 16


@dataclass(frozen=True)
class Step:
    """Views of one int32 buffer on the device. Their lengths are a bucket's limits."""

    num_rows: Tensor  # (1,)
    tokens: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    tables: Tensor  # (rows,) where in `pages` the row's sequence begins
    tiles: Tensor  # (tiles + 1,) tile i is rows tiles[i] to tiles[i + 1], all of one sequence
    num_draws: Tensor  # (1,)
    draw_rows: Tensor  # (draws,) the row that each draw follows
    draw_settings: Tensor  # (draws, len(DrawSettings)) viewed as float32
    pages: Tensor  # every sequence's page table, end to end

    @property
    def max_rows(self) -> int:
        return len(self.tokens)
