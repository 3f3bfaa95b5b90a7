"""Chooses the backend for an encoder's checkpoint and its device."""

import gc
import logging
from typing import TYPE_CHECKING

from headway.backends.encoding import EncoderBackend
from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.causal import Causal

if TYPE_CHECKING:
    from headway.backends.torch.device import Device

logger = logging.getLogger("headway.encoders.loading")


def create_backend(
    checkpoint: EncoderCheckpoint, max_model_len: int, device: str, *, int8: bool
) -> EncoderBackend:
    body, head = checkpoint.body, checkpoint.head
    if device == "cpu":
        from headway.backends.cpu import CpuEncoder

        return CpuEncoder(checkpoint, max_model_len, int8=int8)

    assert not int8, "the options refuse it on a GPU"
    from headway.backends.torch.causal_encoder import PlainCausalEncoder
    from headway.backends.torch.checking import KernelError
    from headway.backends.torch.device import open_device
    from headway.backends.torch.encoder import TorchEncoder

    gpu = open_device(device)
    try:
        return _on_kernels(checkpoint, max_model_len, gpu)
    except KernelError as error:
        logger.warning(
            "The %s runs on plain torch, which is slower: %s.", checkpoint.kind, str(error)
        )
    gc.collect()  # the first backend's tensors are in cycles
    if isinstance(body, Causal):
        return PlainCausalEncoder(body, head, gpu)
    return TorchEncoder(body, head, max_model_len, gpu, plain=True)


def _on_kernels(checkpoint: EncoderCheckpoint, max_model_len: int, gpu: "Device") -> EncoderBackend:
    from headway.backends.torch.causal_encoder import TorchCausalEncoder
    from headway.backends.torch.encoder import TorchEncoder

    body, head = checkpoint.body, checkpoint.head
    backend = (
        TorchCausalEncoder(body, head, max_model_len, gpu)
        if isinstance(body, Causal)
        else TorchEncoder(body, head, max_model_len, gpu)
    )
    backend.check()
    return backend
