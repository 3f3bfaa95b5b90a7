"""Random blocks of every quantised type, since the `gguf` package cannot quantise to most."""

import gguf
import numpy as np

from headway.checkpoints.quantised import Quantised

SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
WITH_OFFSETS = ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


def random_blocks(name, rng, outputs, inputs, std, integers=None):
    """Weights with a mean of about 0. `integers` gives each row one byte for all but its scales."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]

    def scaled(blocks, scale, offset):
        if name == "MXFP4":
            blocks[..., :1] = np.rint(128 + np.log2(scale))
        else:
            fields = np.float16(np.dstack([scale, offset][: 1 + (name in WITH_OFFSETS)]))
            blocks[..., SCALES_AT.get(name, 0) :][..., : 2 * fields.shape[2]] = fields.view("B")
        return blocks.reshape(len(blocks), -1)

    sample, one = rng.integers(0, 256, (1, 256, size), np.uint8), np.ones((1, 256, 1))
    unit = gguf.dequantize(scaled(sample, one, 0 * one), kind)
    offset = 0
    if name in WITH_OFFSETS:
        offset = -unit.mean() / gguf.dequantize(scaled(sample, 0 * one, one), kind).mean()
        unit = gguf.dequantize(scaled(sample, one, offset * one), kind)

    blocks = rng.integers(0, 256, (outputs, inputs // weights, size), np.uint8)
    if integers is not None:
        blocks[:] = integers[:, None, None]
    scales = std / unit.std() * rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1))
    return Quantised(name, scaled(blocks, scales, offset * scales))
