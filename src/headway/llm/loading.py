"""Puts an engine together: the checkpoint, a backend for the device, and the scheduler."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from headway.backends.interface import Backend, BackendOptions
from headway.checkpoints import Checkpoint, Outline
from headway.exceptions import CheckpointError, InvalidRequest, OutOfMemoryError
from headway.llm.calibration import calibrate
from headway.llm.core import EngineCore
from headway.llm.devices import check_device, choose_device, stay_on_cpu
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
    model: str | os.PathLike[str],
    options: EngineOptions,
    turn_on: Callable[[str], Turn] = lambda device: SoleTurn(),
) -> LoadedModel:
    """Raises a `HeadwayError` whose one line names the cause."""
    check_device(options.device)  # before a long download
    checkpoint = Checkpoint.open(model)
    return assemble(checkpoint, options, OneStage(load_stage(checkpoint, options, turn_on)))


def load_stage(
    checkpoint: Checkpoint, options: EngineOptions, turn_on: Callable[[str], Turn]
) -> Stage:
    """`turn_on` is told which device the layers have come to be on."""
    if options.quantize and options.device.startswith("cuda"):
        raise InvalidRequest(
            f"quantize needs the CPU, and the device is {options.device}", "quantize"
        )
    checkpoint = checkpoint.as_int8() if options.quantize else checkpoint
    create = partial(_create_backend, checkpoint, backend_options(checkpoint, options))
    backend, device = _place(create, options.device, is_quantised=checkpoint.weights.is_quantised)
    return Stage(backend, turn_on(device), is_last=checkpoint.weights.has_head)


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


def _place(
    create: Callable[[str], Backend], asked: str, *, is_quantised: bool
) -> tuple[Backend, str]:
    device = choose_device(asked, is_quantised=is_quantised)
    if asked == "auto" and device != "cpu":
        try:
            return create(device), device
        except CheckpointError:
            raise
        except Exception as error:  # too little memory, or whatever the driver or compiler raises
            device = stay_on_cpu(f"the GPU could not load the model ({error})")
    return create(device), device


def _create_backend(checkpoint: Checkpoint, options: BackendOptions, device: str) -> Backend:
    if device == "cpu":
        from headway.backends.cpu import CpuBackend

        return CpuBackend(checkpoint, options)
    from headway.backends.torch import TorchBackend

    return TorchBackend(checkpoint, options, device)
