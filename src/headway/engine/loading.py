"""Puts an engine together: the checkpoint, a backend, and a scheduler calibrated on them."""

import gc
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec

from headway.backends.interface import BackendOptions, ModelBackend, require_memory
from headway.checkpoints import Checkpoint, ModelMetadata, is_encoder
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.device.machine import available_memory
from headway.device.turn import SoleTurn, Turn
from headway.engine.calibration import calibrate
from headway.engine.core import EngineCore
from headway.engine.devices import NEEDS_EXTRA, check_device, choose_device, place
from headway.engine.input_processor import InputProcessor
from headway.engine.options import EngineOptions
from headway.engine.pipeline import LocalPipeline, Pipeline, Stage
from headway.engine.speculation.draft_head import HeadDrafter
from headway.engine.speculation.draft_loading import (
    draft_memory,
    load_draft_model,
    open_draft_model,
)
from headway.engine.speculation.draft_model import DraftModel
from headway.engine.speculation.ngrams import NgramDrafter
from headway.engine.speculation.speculator import Speculator
from headway.exceptions import CheckpointError, EngineError, InvalidRequest, OutOfMemoryError
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.validation.values import refusal

logger = logging.getLogger("headway.llm.loading")


@dataclass(frozen=True)
class LoadedModel:
    input_processor: InputProcessor
    core: EngineCore
    description: str
    """The device and the limits, in a few words."""


def load(
    model: str | os.PathLike[str],
    options: EngineOptions,
    turn_on: Callable[[str], Turn] = lambda device: SoleTurn(),
) -> LoadedModel:
    """Loads a language model on Headway's own backends if they can run it, or on transformers.

    Raises a `HeadwayError` whose one line names the cause.
    """
    check_device(options.device)  # before a long download
    if is_encoder(model):
        raise CheckpointError(
            f"cannot load {os.fspath(model)!r}: it is an embedder or a reranker, and generates no "
            "text; use `headway serve` or serve.model"
        )
    try:
        checkpoint = Checkpoint.open(model)
    except CheckpointError:
        if not (feature := find_unsupported_feature(model)):
            raise
    else:
        if options.draft_model:
            return _load_with_draft_model(checkpoint, options.draft_model, options, turn_on)
        stage = load_stage(checkpoint, options, turn_on)
        return assemble(checkpoint, options, LocalPipeline(stage))
    return _load_with_transformers(model, feature, options, turn_on)


def load_stage(
    checkpoint: Checkpoint,
    options: EngineOptions,
    turn_on: Callable[[str], Turn],
    capacity: BackendCapacity | None = None,
) -> Stage:
    """Loads a checkpoint's layers. `turn_on` is called with the device that holds them.

    `capacity` is that of a split model, if it was planned for CPUs.
    """
    is_last = checkpoint.spec.head is not None
    if options.quantize and checkpoint.weights.is_quantised and is_last:
        logger.warning("%s is quantised already, so it runs as it is.", checkpoint.name)
    checkpoint = checkpoint.as_int8() if options.quantize else checkpoint
    wanted = replace(backend_options(checkpoint, options), capacity=capacity)
    turn_on = cache(turn_on)  # a CPU's backend takes the stage's turn while it loads
    drafts = options.speculation != "off"
    create = partial(_create_backend, checkpoint, wanted, turn_on, drafts=drafts)
    backend, device = place(
        create,
        options.device,
        is_quantised=checkpoint.weights.is_quantised,
        kv_cache_dtype=options.kv_cache_dtype,
    )
    return Stage(backend, turn_on(device), is_last=is_last)


def needs_built_in(option: str, model: str | os.PathLike[str], feature: str) -> InvalidRequest:
    return InvalidRequest(
        f"{option} is only for built-in models, and {os.fspath(model)!r} has {feature}, which is "
        "not built in; leave the option out",
        option,
    )


def backend_options(metadata: ModelMetadata, options: EngineOptions) -> BackendOptions:
    longest = metadata.max_len
    if options.max_model_len and options.max_model_len > longest:
        rule = f"be at most {longest}, the model's own limit"
        raise refusal("max_model_len", rule, options.max_model_len)
    return BackendOptions(
        max_model_len=options.max_model_len or longest,
        max_num_seqs=options.max_num_seqs,
        kv_cache_memory=options.kv_cache_bytes(),
        num_tokens=metadata.tokenizer.num_tokens,
        unused_tokens=(*metadata.tokenizer.unused_tokens, *metadata.generation.suppress_tokens),
        threads=options.threads,
        kv_cache_dtype=options.kv_cache_dtype,
    )


def assemble(
    metadata: ModelMetadata,
    options: EngineOptions,
    pipeline: Pipeline,
    draft_model: DraftModel | None = None,
) -> LoadedModel:
    """Builds an engine around layers that are loaded already, here or in other processes."""
    # Every request that the input processor accepts must fit, or it would wait for ever.
    cache_tokens = pipeline.capacity.num_tokens
    if options.max_model_len and options.max_model_len > cache_tokens:
        raise OutOfMemoryError(
            f"max_model_len is {options.max_model_len}, but the KV cache holds {cache_tokens} "
            "tokens; lower it, or raise kv_cache_memory"
        )
    max_model_len = min(options.max_model_len or metadata.max_len, cache_tokens)
    speculates = options.speculates(pipeline.capacity)
    cost = calibrate(
        pipeline,
        max_model_len=max_model_len,
        max_num_seqs=options.max_num_seqs,
        vocab_size=metadata.vocab_size,
    )
    scheduler = TokenScheduler(pipeline.capacity, options.policy(), cost)
    head = HeadDrafter(scheduler.cache) if pipeline.capacity.has_draft_head else None
    num_tokens, speculator = metadata.tokenizer.num_tokens, None
    description = (
        f"{pipeline.description}, context {max_model_len:,}, KV cache {cache_tokens:,} tokens"
    )
    if options.kv_cache_dtype != "auto":
        description += f" in {options.kv_cache_dtype}"
    if speculates:
        speculator = Speculator(scheduler, num_tokens, [NgramDrafter()], draft_model, head)
        sources = {"n-grams": True, "its draft head": head, "a draft model": draft_model}
        description += ", drafts from " + " and ".join(filter(sources.get, sources))
    return LoadedModel(
        InputProcessor(metadata, max_model_len, needs_hints=bool(scheduler.cache.bounded)),
        EngineCore(pipeline, scheduler, metadata.tokenizer, speculator),
        description,
    )


def _load_with_draft_model(
    checkpoint: Checkpoint,
    name: str | os.PathLike[str],
    options: EngineOptions,
    turn_on: Callable[[str], Turn],
) -> LoadedModel:
    """Whatever is wrong with the draft model is refused before the long load of its target."""
    weights = (checkpoint.as_int8() if options.quantize else checkpoint).weights
    device = choose_device(
        options.device, is_quantised=weights.is_quantised, kv_cache_dtype=options.kv_cache_dtype
    )
    draft = open_draft_model(name, checkpoint, device)
    needed = weights.nbytes + (options.kv_cache_bytes() or 0) + draft_memory(draft, options)
    require_memory(needed, available_memory(), "or leave draft_model out")
    stage = load_stage(checkpoint, replace(options, device=device), turn_on)
    draft_model = load_draft_model(draft, checkpoint, options, stage.turn)
    return assemble(checkpoint, options, LocalPipeline(stage), draft_model)


def _load_with_transformers(
    model: str | os.PathLike[str],
    feature: str,
    options: EngineOptions,
    turn_on: Callable[[str], Turn],
) -> LoadedModel:
    if names := options.int8_options():
        raise needs_built_in(names[0], model, feature)
    if options.draft_model:
        raise needs_built_in("draft_model", model, feature)
    if not (find_spec("torch") and find_spec("transformers")):
        raise CheckpointError(
            f"cannot load {os.fspath(model)!r}: {feature} is not built in, and running it through "
            f"transformers {NEEDS_EXTRA}"
        )
    from headway.backends.transformers import TransformersBackend
    from headway.checkpoints.transformers import TransformersCheckpoint

    checkpoint = TransformersCheckpoint.open(model, trust_remote_code=options.trust_remote_code)
    create = partial(TransformersBackend, checkpoint, backend_options(checkpoint, options))
    backend, device = place(create, options.device, is_quantised=False)
    stage = Stage(backend, turn_on(device), is_last=True)
    loaded = assemble(checkpoint, options, LocalPipeline(stage))
    _warn_of_fallback(checkpoint.name, f"{feature} is not built in", backend.lacks)
    return loaded


def _create_backend(
    checkpoint: Checkpoint,
    options: BackendOptions,
    turn_on: Callable[[str], Turn],
    device: str,
    *,
    drafts: bool,
) -> ModelBackend:
    if device == "cpu":
        from headway.backends.cpu import CpuBackend
        from headway.backends.cpu.draft_head import with_draft_head_if_it_fits

        if drafts:
            checkpoint = with_draft_head_if_it_fits(checkpoint, options)
        return CpuBackend(checkpoint, options, turn=turn_on(device))
    from headway.backends.torch.blocks import KernelError

    try:
        return _create_torch_backend(checkpoint, options, device)
    except KernelError as error:
        fault = str(error)
    gc.collect()  # frees the failed backend's tensors, which are in reference cycles
    return _fall_back_to_transformers(checkpoint, options, device, fault)


def _create_torch_backend(
    checkpoint: Checkpoint, options: BackendOptions, device: str
) -> ModelBackend:
    from headway.backends.torch import TorchBackend

    backend = TorchBackend(checkpoint, options, device)
    backend.check()
    return backend


def _fall_back_to_transformers(
    checkpoint: Checkpoint, options: BackendOptions, device: str, fault: str
) -> ModelBackend:
    """Raises `EngineError` if transformers fails too. "auto" then takes the CPU."""
    is_whole = checkpoint.spec.embedding and checkpoint.spec.head
    is_readable = not (checkpoint.is_gguf or checkpoint.weights.is_quantised)
    if not (is_whole and is_readable and find_spec("transformers")):
        raise EngineError(f"{fault}, and transformers cannot stand in; use the device cpu")
    from headway.backends.transformers import TransformersBackend
    from headway.checkpoints.transformers import TransformersCheckpoint

    try:
        fallback = TransformersCheckpoint.open(checkpoint.name)
        backend = TransformersBackend(fallback, options, device)
    except CheckpointError as error:
        raise EngineError(f"{fault}, and transformers failed too ({error})") from error
    _warn_of_fallback(checkpoint.name, fault, backend.lacks)
    return backend


def _warn_of_fallback(name: str, reason: str, lacks: list[str]) -> None:
    listed = ", ".join(lacks[:-1]) + " and " + lacks[-1]
    message = "%s runs through transformers, because %s. It is slower, and lacks %s."
    logger.warning(message, name, reason, listed)
