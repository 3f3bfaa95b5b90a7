"""Puts an engine together: the checkpoint, a backend for the device, and the scheduler."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from headway.backends.interface import Backend, BackendOptions
from headway.checkpoints import Checkpoint
from headway.exceptions import EngineError, InvalidRequest, OutOfMemoryError
from headway.llm.calibration import calibrate
from headway.llm.core import EngineCore
from headway.llm.frontend import Frontend
from headway.llm.inbox import Inbox
from headway.llm.options import EngineOptions
from headway.scheduling.scheduler import TokenScheduler
from headway.turn import SoleTurn, Turn


@dataclass(frozen=True)
class LoadedModel:
    frontend: Frontend
    core: EngineCore
    description: str
    """The device and the limits, in a few words."""


def load(
    model: str | os.PathLike[str], options: EngineOptions, turn: Turn | None = None
) -> LoadedModel:
    """Raises a `HeadwayError` whose one line names the cause."""
    device = choose_device(options.device)
    checkpoint = Checkpoint.open(model)
    longest = checkpoint.config.max_len
    if options.max_model_len and options.max_model_len > longest:
        raise InvalidRequest(
            f"max_model_len must be at most {longest}, the model's own limit; "
            f"got {options.max_model_len}",
            "max_model_len",
        )
    wanted = BackendOptions(
        max_model_len=options.max_model_len or longest,
        max_num_seqs=options.max_num_seqs,
        kv_cache_memory=options.kv_cache_bytes(),
        num_tokens=checkpoint.tokenizer.num_tokens,
        unused_tokens=checkpoint.tokenizer.unused_tokens,
    )
    backend = _create_backend(checkpoint, wanted, device)

    # Every request that the front end accepts must fit, or it would wait for ever.
    cache_tokens = backend.capacity.num_tokens
    if options.max_model_len and options.max_model_len > cache_tokens:
        raise OutOfMemoryError(
            f"max_model_len is {options.max_model_len}, but the KV cache holds {cache_tokens} "
            "tokens; lower it, or raise kv_cache_memory"
        )
    max_model_len = min(wanted.max_model_len, cache_tokens)
    turn = turn or SoleTurn()
    while not turn.take(0):  # timings beside another model's work would mean nothing
        pass
    try:
        cost = calibrate(backend, max_model_len)
    finally:
        turn.release()
    scheduler = TokenScheduler(backend.capacity, options.policy(), cost)
    return LoadedModel(
        Frontend(checkpoint, max_model_len),
        EngineCore(backend, scheduler, checkpoint.tokenizer, Inbox(turn)),
        f"{backend.description}, context {max_model_len:,}, KV cache {cache_tokens:,} tokens",
    )


def choose_device(device: str) -> str:
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", device)):
        raise InvalidRequest(f"device must be auto, cpu, cuda or cuda:N; got {device!r}", "device")
    has_extra = bool(find_spec("torch") and find_spec("triton"))
    if device == "auto":
        # Importing torch takes seconds, so look for the driver first.
        has_driver = any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))
        if not (has_driver and has_extra):
            return "cpu"
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and not has_extra:
        raise EngineError(
            f"device {device} needs torch and triton; install Headway's extra `torch`"
        )
    return device


def _create_backend(checkpoint: Checkpoint, options: BackendOptions, device: str) -> Backend:
    if device == "cpu":
        from headway.backends.cpu import CpuBackend

        return CpuBackend(checkpoint, options)
    from headway.backends.torch import TorchBackend

    return TorchBackend(checkpoint, options, device)
