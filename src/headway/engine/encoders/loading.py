"""Chooses the backend for an encoder's checkpoint and its device."""

import gc
import logging

from headway.backends.encoding import EncoderBackend
from headway.checkpoints import EncoderCheckpoint

logger = logging.getLogger("headway.encoders.loading")


def create_backend(
    checkpoint: EncoderCheckpoint, max_model_len: int, device: str, *, int8: bool
) -> EncoderBackend:
    if device == "cpu":
        from headway.backends.cpu import CpuEncoder

        return CpuEncoder(checkpoint, max_model_len, int8=int8)

    assert not int8, "the options refuse it on a GPU"
    from headway.backends.torch.checking import KernelError
    from headway.backends.torch.device import open_device
    from headway.backends.torch.encoder import create_encoder

    gpu = open_device(device)
    try:
        return create_encoder(checkpoint, max_model_len, gpu, plain=False)
    except KernelError as error:
        logger.warning(
            "The %s runs on plain torch, which is slower: %s.", checkpoint.kind, str(error)
        )
    gc.collect()  # the first backend's tensors are in cycles
    return create_encoder(checkpoint, max_model_len, gpu, plain=True)
