"""Packs the blocks that work on several residual streams, and looks up n-gram embeddings."""

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.basic import PLAIN_BRANCH, BlockPacker, Packed
from headway.backends.cpu.blocks.recurrent import allocate_slots, pack_convolution
from headway.backends.cpu.packing import round_up
from headway.backends.cpu.table import Table
from headway.backends.interface import ForwardBatch
from headway.models.blocks.streams import HyperConnection, NgramInput, StreamMix


def pack_stream_mix(mix: StreamMix, packer: BlockPacker) -> Packed:
    width = mix.count * packer.width
    inputs = ("down", "inject") if isinstance(mix, HyperConnection) else ("down",)
    return {
        "rank": mix.rank,
        "norm": packer.norm(mix.norm, "norm", width),
        "inputs": tuple(packer.linear(width, name) for name in inputs),
        "up": packer.linear(round_up(mix.rank, STRIP), "up"),
    }


class NgramLookup:
    """The part of an `NgramInput` that comes before the kernels: it hashes and reads the table.

    A sequence's latest tokens are kept in its state slots. They then follow it through cache hits
    and preemptions as the rest of its recurrent state does.
    """

    def __init__(self, block: NgramInput, table: Table, *, slots: int, max_rows: int) -> None:
        self._block, self._table = block, table
        hash = block.hash
        self._multipliers, self._offsets, self._sizes = (
            np.array(values, np.uint64) for values in (hash.multipliers, hash.offsets, hash.sizes)
        )
        self._latest = np.zeros((slots, len(hash.multipliers) - 1), np.uint32)  # newest first
        self._history = allocate_slots(block.history_values, slots)
        self._embeddings = np.zeros((max_rows, round_up(block.size, STRIP)), np.float32)

    def pack(self, packer: BlockPacker) -> Packed:
        block = self._block
        width, size = block.streams * packer.width, self._embeddings.shape[1]
        norms = "key_norm", "query_norm", "conv_norm"
        return PLAIN_BRANCH | {
            "kind": "ngrams",
            "size": block.size,
            "embeddings": self._embeddings,
            "inputs": (packer.linear(size, "key"), packer.linear(size, "value")),
            "conv": pack_convolution(packer.get("conv"), self._history, block.dilation),
            **{name: packer.norm(block.norm, name, width) for name in norms},
        }

    def look_up(self, batch: ForwardBatch) -> None:
        """Gives the kernels the embeddings of this batch, until the next call."""
        assert batch.write_slots is not None
        ngrams, is_kept = self._ngrams(batch), batch.write_slots >= 0
        self._latest[batch.write_slots[is_kept]] = ngrams[is_kept, :-1]
        hashes = np.bitwise_xor.accumulate(ngrams * self._multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self._sizes) // hashes.shape[1], axis=1)
        rows = self._table.rows((by_head % self._sizes + self._offsets).ravel().astype(np.int64))
        self._embeddings[: len(ngrams), : self._block.size] = rows.reshape(len(ngrams), -1)

    def _ngrams(self, batch: ForwardBatch) -> NDArray[np.uint64]:
        """(rows, the longest n) Each row's token, and then those before it as they are hashed."""
        assert batch.read_slots is not None
        end, has_past = self._block.hash.end_token, batch.starts > 0
        latest = np.full((len(batch.starts), self._latest.shape[1]), end, np.uint32)
        latest[has_past] = self._latest[batch.read_slots[has_past]]
        ngrams = np.empty((len(batch.tokens), len(self._multipliers)), np.uint64)
        ngrams[:, 0], firsts = batch.tokens, batch.counts.cumsum() - batch.counts
        for back in range(1, ngrams.shape[1]):
            ngrams[1:, back] = ngrams[:-1, back - 1]
            ngrams[firsts, back] = latest[:, back - 1]
            if back > 1:
                ngrams[ngrams[:, back - 1] == end, back] = end
        return ngrams
