"""Puts an engine together: the checkpoint, a backend for the device, and the scheduler."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from headway.backends.interface import Backend, BackendOptions
from headway.checkpoints import Checkpoint, Outline
from headway.exceptions import EngineError, InvalidRequest, OutOfMemoryError
from headway.llm.calibration import calibrate
from headway.llm.core import EngineCore
from headway.llm.frontend import Frontend
from headway.llm.options import EngineOptions
from headway.llm.pipeline import OneStage, Pipeline
from headway.llm.stage import Stage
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
    choose_device(options.device)  # before a long download
    checkpoint = Checkpoint.open(model)
    return assemble(checkpoint, options, OneStage(load_stage(checkpoint, options, turn)))


def load_stage(checkpoint: Checkpoint, options: EngineOptions, turn: Turn | None) -> Stage:
    wanted, device = backend_options(checkpoint, options), choose_device(options.device)
    if options.quantize and device != "cpu":
        raise InvalidRequest(f"quantize needs the CPU, and the device is {device}", "quantize")
    backend = _create_backend(
        checkpoint.as_int8() if options.quantize else checkpoint, wanted, device
    )
    return Stage(backend, turn or SoleTurn(), is_last=checkpoint.weights.has_head)


def backend_options(outline: Outline, options: EngineOptions) -> BackendOptions:
    longest = outline.config.max_len
    if options.max_model_len and options.max_model_len > longest:
        raise InvalidRequest(
            f"max_model_len must be at most {longest}, the model's own limit; "
            f"got {options.max_model_len}",
            "max_model_len",
        )
    return BackendOptions(
        max_model_len=options.max_model_len or longest,
        max_num_seqs=options.max_num_seqs,
        kv_cache_memory=options.kv_cache_bytes(),
        num_tokens=outline.tokenizer.num_tokens,
        unused_tokens=outline.tokenizer.unused_tokens,
    )


def assemble(outline: Outline, options: EngineOptions, pipeline: Pipeline) -> LoadedModel:
    # Every request that the front end accepts must fit, or it would wait for ever.
    cache_tokens = pipeline.capacity.num_tokens
    if options.max_model_len and options.max_model_len > cache_tokens:
        raise OutOfMemoryError(
            f"max_model_len is {options.max_model_len}, but the KV cache holds {cache_tokens} "
            "tokens; lower it, or raise kv_cache_memory"
        )
    max_model_len = min(options.max_model_len or outline.config.max_len, cache_tokens)
    cost = calibrate(pipeline, max_model_len)
    scheduler = TokenScheduler(pipeline.capacity, options.policy(), cost)
    return LoadedModel(
        Frontend(outline, max_model_len),
        EngineCore(pipeline, scheduler, outline.tokenizer),
        f"{pipeline.description}, context {max_model_len:,}, KV cache {cache_tokens:,} tokens",
    )


def choose_device(device: str) -> str:
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", device)):
        raise InvalidRequest(
            f"device must be auto, cpu, cuda, cuda:N or, when served, cpu:CORES; got {device!r}",
            "device",
        )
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
