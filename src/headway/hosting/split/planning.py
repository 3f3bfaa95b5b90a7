"""Measures a checkpoint, and decides what each of its stages holds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.backends.cpu.memory import PAGE_SIZE, cache_layout, default_pages
from headway.backends.interface import asked_pages
from headway.checkpoints import Checkpoint, is_encoder
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.device.machine import gibibytes
from headway.engine.devices import choose_device
from headway.engine.loading import backend_options, needs_built_in
from headway.engine.options import EngineOptions
from headway.exceptions import OutOfMemoryError
from headway.hosting.process import stage_devices
from headway.models.spec import ModelSpec
from headway.scheduling.tokens.split import OVERHEAD, UNLIMITED, ModelFootprint, StagePlan, split
from headway.validation.values import refusal

MIN_CONTEXT = 512
"""The tokens that the KV cache must hold at least, if no option says how many."""


def plan_stages(
    request: str,
    source: str | Path,
    count: int,
    pipelines: int,
    settings: Mapping[str, Any],
    free: Mapping[str, int],
    reserves_gpu: bool,
) -> list[StagePlan]:
    """`free` is each node's memory. A GPU's memory is not known until its stage starts."""
    if is_encoder(source):
        return []
    if feature := find_unsupported_feature(source):
        raise needs_built_in("stages", source, feature)
    options, first = EngineOptions(**settings), Checkpoint.open(source, range(1))
    weights, spec = (first.as_int8() if options.quantize else first).weights, first.weights.model
    devices, layers = stage_devices(options.device, count), len(spec.layers)
    if count > layers:
        raise refusal("stages", f"be at most {layers}, the layers of {source}", count)
    if "auto" in devices and (weights.is_quantised or not reserves_gpu):
        auto = choose_device("auto", is_quantised=weights.is_quantised)
        devices = ["cpu" if name == "auto" and auto == "cpu" else name for name in devices]
    on_cpu = all(name.startswith("cpu") for name in devices)

    wanted = backend_options(first, options)
    if wanted.kv_cache_memory is None:
        pages = -(-(options.max_model_len or min(MIN_CONTEXT, wanted.max_model_len)) // PAGE_SIZE)
    else:
        pages = asked_pages(wanted.kv_cache_memory, _cache_bytes(spec, range(layers), 1))
    caches = [_cache_bytes(spec, range(index, index + 1), pages) for index in range(layers)]
    model = ModelFootprint(weights.layer_nbytes, caches, weights.table_nbytes)
    stages = split(model, count, pipelines, free if on_cpu else dict.fromkeys(free, UNLIMITED))
    if not stages:
        raise OutOfMemoryError(_too_large(first.name, model, count, pipelines, free))
    if wanted.kv_cache_memory is None:
        affordable = (
            default_pages(_cache_bytes(spec, s.layers, 1), s.budget - model.fixed(s.layers), wanted)
            for s in stages
        )
        pages = max(pages, min(affordable))

    plans = []
    for stage, device in zip(stages, devices, strict=True):
        cache = _cache_bytes(spec, stage.layers, pages)
        memory = model.fixed(stage.layers) + cache
        plan = StagePlan(request, stage.layers, stage.nodes, device, memory, cache)
        if not on_cpu:
            plan = replace(plan, memory=0, kv_cache_memory=wanted.kv_cache_memory and cache)
        plans.append(plan)
    return plans


def _cache_bytes(spec: ModelSpec, layers: range, pages: int) -> int:
    return cache_layout(spec.layers[index] for index in layers).bytes_for(pages)


def _too_large(
    name: str, model: ModelFootprint, count: int, pipelines: int, free: Mapping[str, int]
) -> str:
    layers, all_layers = len(model.weights), sum(model.weights) + sum(model.cache)
    total = pipelines * (all_layers + 2 * model.table + count * OVERHEAD)
    sizes = ", ".join(map(gibibytes, sorted(free.values(), reverse=True)))
    copies = f"{pipelines} copies of " if pipelines > 1 else ""
    return (
        f"{copies}{name} in {count} stages would take {gibibytes(total)}: "
        f"{gibibytes(all_layers // layers)} for each of {layers} layers with its KV cache, "
        f"{gibibytes(OVERHEAD)} for each stage, and {gibibytes(model.table)} at each end. "
        + (f"The free memory by node is {sizes}" if free else "No node has a stage's resources")
        + "; add nodes, use more stages or a smaller KV cache, or first delete a version that runs"
    )
