"""Packs feed-forward networks."""

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.packing import round_up
from headway.models.blocks.feed_forward import Dense


def pack_dense(dense: Dense, packer: BlockPacker) -> Packed:
    return {
        "kind": "dense",
        "intermediate_size": dense.intermediate_size,
        "activation": dense.activation,
        "gated": dense.gated,
        "up": packer.linear(packer.width, *(["gate", "up"] if dense.gated else ["up"])),
        "down": packer.linear(round_up(dense.intermediate_size, STRIP), "down"),
    }
