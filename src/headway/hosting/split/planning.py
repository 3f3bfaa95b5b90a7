"""Measures a checkpoint, and decides what each of its stages holds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.backends.cpu.memory import PAGE_SIZE, default_pages
from headway.backends.memory import asked_pages
from headway.checkpoints import Checkpoint, ModelMetadata, is_encoder
from headway.checkpoints.checkpoint import find_unsupported_feature, read_spec
from headway.device.machine import gibibytes
from headway.engine.devices import choose_device
from headway.engine.loading import backend_options, needs_built_in
from headway.engine.options import EngineOptions
from headway.exceptions import InvalidRequest, OutOfMemoryError
from headway.hosting.process import stage_devices
from headway.scheduling.tokens.split import AMPLE, OVERHEAD, ModelFootprint, Share, StagePlan, split

LEAST_CONTEXT = 512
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
    """`free` is each node's memory. A GPU's is not known until its stage starts."""
    if is_encoder(source):
        return []
    if gap := find_unsupported_feature(source):
        raise needs_built_in("stages", source, gap)
    options, outline = EngineOptions(**settings), ModelMetadata.open(source)
    spec = read_spec(source)
    devices, layers = stage_devices(options.device, count), len(spec.layers)
    if count > layers:
        raise InvalidRequest(
            f"stages must be at most {layers}, the layers of {outline.name}; got {count}", "stages"
        )
    wanted = backend_options(outline, options)
    page = spec.layers[0].mixer.kv_values_per_token * PAGE_SIZE * 2  # of one layer, in bytes
    if wanted.kv_cache_memory is None:
        pages = -(-(options.max_model_len or min(LEAST_CONTEXT, wanted.max_model_len)) // PAGE_SIZE)
    else:
        pages = asked_pages(wanted.kv_cache_memory, layers * page)

    first = Checkpoint.open(source, range(1))
    weights = (first.as_int8() if options.quantize else first).weights
    if "auto" in devices and (weights.is_quantised or not reserves_gpu):
        auto = choose_device("auto", is_quantised=weights.is_quantised)
        devices = ["cpu" if name == "auto" and auto == "cpu" else name for name in devices]
    on_cpu = all(name.startswith("cpu") for name in devices)
    model = ModelFootprint(layers, weights.layer_nbytes, weights.table_nbytes, pages * page)
    shares = split(model, count, pipelines, free if on_cpu else dict.fromkeys(free, AMPLE))
    if not shares:
        raise OutOfMemoryError(_too_large(outline.name, model, count, pipelines, free))
    if wanted.kv_cache_memory is None:
        roomy = (default_pages(len(s.layers) * page, _left(s, model), wanted) for s in shares)
        pages = max(pages, min(roomy))

    plans = []
    for share, device in zip(shares, devices, strict=True):
        cache = len(share.layers) * pages * page
        memory = share.room - _left(share, model) + cache
        plan = StagePlan(request, share.layers, share.nodes, device, memory, cache)
        if not on_cpu:
            plan = replace(plan, memory=0, kv_cache_memory=wanted.kv_cache_memory and cache)
        plans.append(plan)
    return plans


def _left(share: Share, model: ModelFootprint) -> int:
    """The bytes that could go to its KV cache."""
    has_table = 0 in share.layers or model.layers - 1 in share.layers
    return share.room - OVERHEAD - len(share.layers) * model.layer - has_table * model.table


def _too_large(
    name: str, model: ModelFootprint, count: int, pipelines: int, free: Mapping[str, int]
) -> str:
    layer = model.layer + model.kv_per_layer
    total = pipelines * (model.layers * layer + 2 * model.table + count * OVERHEAD)
    sizes = ", ".join(map(gibibytes, sorted(free.values(), reverse=True)))
    copies = f"{pipelines} copies of " if pipelines > 1 else ""
    return (
        f"{copies}{name} in {count} stages would take {gibibytes(total)}: {gibibytes(layer)} for "
        f"each of {model.layers} layers with its KV cache, {gibibytes(OVERHEAD)} for each stage, "
        f"and {gibibytes(model.table)} at each end. "
        + (f"The free memory by node is {sizes}" if free else "No node has a stage's resources")
        + "; add nodes, use more stages or a smaller KV cache, or first delete a version that runs"
    )
