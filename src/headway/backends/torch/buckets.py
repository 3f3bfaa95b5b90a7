"""The sizes that steps are launched at. A batch runs in the smallest bucket that holds it."""

from dataclasses import dataclass

from headway.backends.interface import BackendOptions
from headway.backends.torch.device import Device
from headway.backends.torch.kernels.attention import AttentionPlan, plan_attention
from headway.checkpoints.architecture import ModelConfig

# Unused rows cost next to nothing, so there is a size only where the best launch changes.
_SIZES = (4, 16, 32, 64, 128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class Bucket:
    rows: int
    sequences: int
    attention: AttentionPlan

    @property
    def tiles(self) -> int:
        """A sequence's first row starts a tile. After that, it takes `tile_rows` to start one."""
        return self.sequences + (self.rows - self.sequences) // self.attention.tile_rows


def plan_buckets(config: ModelConfig, options: BackendOptions, device: Device) -> list[Bucket]:
    """In ascending order."""
    sizes = [*_SIZES, options.max_num_seqs] if options.max_num_seqs > _SIZES[-1] else _SIZES
    buckets = []
    for rows in sizes:
        sequences = min(rows, options.max_num_seqs)
        buckets.append(Bucket(rows, sequences, plan_attention(rows, config, device)))
        if rows >= options.max_num_seqs * options.max_model_len:
            break
    return buckets
