"""Chooses the backend for an encoder's checkpoint and its device."""

from headway.backends.encoding import EncoderBackend
from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.causal import Causal


def create_backend(
    checkpoint: EncoderCheckpoint, max_model_len: int, device: str, *, int8: bool
) -> EncoderBackend:
    body, head = checkpoint.body, checkpoint.head
    if device == "cpu":
        from headway.backends.cpu import CpuCausalEncoder, CpuEncoder

        if isinstance(body, Causal):
            return CpuCausalEncoder(body, head, max_model_len, int8=int8)
        return CpuEncoder(body, head, max_model_len, int8=int8)

    assert not int8, "the options refuse it on a GPU"
    from headway.backends.torch.causal_encoder import TorchCausalEncoder
    from headway.backends.torch.device import open_device
    from headway.backends.torch.encoder import TorchEncoder

    if isinstance(body, Causal):
        return TorchCausalEncoder(body, head, max_model_len, open_device(device))
    return TorchEncoder(body, head, max_model_len, open_device(device))
