"""Packs per-layer embeddings."""

from headway.backends.cpu.blocks.basic import PLAIN_BRANCH, BlockPacker, Packed
from headway.models.blocks.per_layer import PerLayerEmbedding, PerLayerInput


def pack_per_layer_embedding(embedding: PerLayerEmbedding, packer: BlockPacker) -> Packed:
    return {
        "layers": embedding.layers,
        "size": embedding.size,
        "projection": packer.linear(packer.width, "projection"),
        "norm": packer.norm(embedding.norm, "norm", embedding.size),
    }


def pack_per_layer_input(block: PerLayerInput, packer: BlockPacker) -> Packed:
    return PLAIN_BRANCH | {
        "kind": "per_layer_input",
        "index": block.index,
        "size": block.size,
        "activation": block.activation,
        "gate": packer.linear(packer.width, "gate"),
        "out": packer.linear(block.size, "out"),
        "after": packer.norm(block.after, "after"),
    }
