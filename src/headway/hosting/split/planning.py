"""Measures a checkpoint, and decides what each of its stages holds."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from headway.backends.cpu.memory import asked_budget, cache_layout, default_budget, divide_budget
from headway.backends.interface import BackendOptions
from headway.checkpoints import Checkpoint, is_encoder
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.checkpoints.weights import Weights
from headway.device.machine import gibibytes
from headway.engine.devices import choose_device
from headway.engine.loading import backend_options, needs_built_in
from headway.engine.options import EngineOptions
from headway.engine.speculation.draft_loading import draft_memory, open_draft_model
from headway.exceptions import OutOfMemoryError
from headway.hosting.process import stage_devices
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.split import OVERHEAD, UNLIMITED, ModelFootprint, StagePlan, split
from headway.scheduling.tokens.state import CacheLayout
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
    if count > (most := len(spec.cuts) + 1):
        rule = f"be at most {most}, since layers of {source} that share KV must stay in one stage"
        raise refusal("stages", rule, count)
    kv_dtype = options.kv_cache_dtype
    if "auto" in devices and (weights.is_quantised or kv_dtype != "auto" or not reserves_gpu):
        auto = choose_device("auto", is_quantised=weights.is_quantised, kv_cache_dtype=kv_dtype)
        devices = ["cpu" if name == "auto" and auto == "cpu" else name for name in devices]
    on_cpu = all(name.startswith("cpu") for name in devices)
    if options.draft_model:
        draft = open_draft_model(options.draft_model, first, "cpu" if on_cpu else "a GPU")
        # It runs beside each pipeline's scheduler, and any node may get one of those.
        taken = -(-pipelines // max(len(free), 1)) * draft_memory(draft, options)
        free = {node: max(0, size - taken) for node, size in free.items()}

    plan = partial(_plan, request, first, devices, pipelines, free, options)
    plans = plan(weights)
    if on_cpu and options.speculation != "off":
        with suppress(OutOfMemoryError):  # a draft head must cost neither the model nor its context
            drafting = plan(weights.with_draft_head())
            longest = options.max_model_len or first.max_len
            if _holds(drafting, longest) or not _holds(plans, longest):
                return drafting
    return plans


def _holds(plans: Sequence[StagePlan], tokens: int) -> bool:
    return all(plan.capacity and plan.capacity.num_tokens >= tokens for plan in plans)


def _plan(
    request: str,
    first: Checkpoint,
    devices: Sequence[str],
    pipelines: int,
    free: Mapping[str, int],
    options: EngineOptions,
    weights: Weights,
) -> list[StagePlan]:
    spec, count, kv_dtype = weights.model, len(devices), options.kv_cache_dtype
    on_cpu = all(name.startswith("cpu") for name in devices)
    wanted, whole = backend_options(first, options), cache_layout(spec.stateful_parts, kv_dtype)
    if (asked := wanted.kv_cache_memory) is None:
        tokens = options.max_model_len or min(MIN_CONTEXT, wanted.max_model_len)
        capacity = _least_capacity(whole, tokens, wanted)
    else:
        capacity = divide_budget(whole, asked_budget(whole, asked), wanted)
    model = _measure(weights, capacity, kv_dtype)
    stages = split(model, count, pipelines, free if on_cpu else dict.fromkeys(free, UNLIMITED))
    if not stages:
        raise OutOfMemoryError(_too_large(first.name, model, count, pipelines, free))
    layouts = [cache_layout(spec.stage(stage.layers).stateful_parts, kv_dtype) for stage in stages]
    if on_cpu and asked is None:
        left = [stage.budget - model.fixed(stage.layers) for stage in stages]
        capacity = _default_capacity(whole, layouts, left, wanted, least=capacity)
    capacity = replace(capacity, has_draft_head=spec.draft_head is not None)

    plans = []
    for (own, nodes, _), layout, device in zip(stages, layouts, devices, strict=True):
        if on_cpu:
            memory = model.fixed(own) + layout.bytes_of(capacity)
            plans.append(StagePlan(request, own, nodes, device, memory, capacity, None))
        else:
            part = asked and asked * layout.bytes_for(1) // whole.bytes_for(1)
            plans.append(StagePlan(request, own, nodes, device, 0, None, part))
    return plans


def _measure(weights: Weights, capacity: BackendCapacity, kv_dtype: str) -> ModelFootprint:
    spec = weights.model
    last = spec.stage(range(len(spec.layers) - 1, len(spec.layers)))  # with any draft head's state
    states = [*([layer] for layer in spec.layers[:-1]), last.stateful_parts]
    return ModelFootprint(
        weights=weights.layer_nbytes,
        cache=[cache_layout(parts, kv_dtype).bytes_of(capacity) for parts in states],
        embedding=weights.embedding_nbytes,
        head=weights.head_nbytes,
        work=[layer.matrix_values(spec.hidden_size) for layer in spec.layers],
        head_work=spec.vocab_size * spec.hidden_size,
        cuts=spec.cuts,
    )


def _least_capacity(whole: CacheLayout, tokens: int, options: BackendOptions) -> BackendCapacity:
    """The smallest pools in which a sequence of `tokens` fits."""
    budgets = range(whole.bytes_for(1), UNLIMITED)
    index = bisect_left(budgets, tokens, key=lambda b: divide_budget(whole, b, options).num_tokens)
    return divide_budget(whole, budgets[index], options)


def _default_capacity(
    whole: CacheLayout,
    stages: Sequence[CacheLayout],
    left: Sequence[int],
    options: BackendOptions,
    least: BackendCapacity,
) -> BackendCapacity:
    """The largest pools that every stage can afford, if its weights leave it `left` bytes."""
    any_batch = replace(options, max_num_seqs=UNLIMITED)  # what is useful depends on the whole
    shares = [default_budget(*each, any_batch) for each in zip(stages, left, strict=True)]

    def is_too_large(budget: int) -> bool:
        capacity = divide_budget(whole, budget, options)
        return any(s.bytes_of(capacity) > share for s, share in zip(stages, shares, strict=True))

    budgets = range(whole.bytes_for(1), default_budget(whole, sum(left), options) + 1)
    if not (affordable := bisect_left(budgets, True, key=is_too_large)):
        return least
    capacity = divide_budget(whole, budgets[affordable - 1], options)
    return capacity if capacity.num_tokens >= least.num_tokens else least


def _too_large(
    name: str, model: ModelFootprint, count: int, pipelines: int, free: Mapping[str, int]
) -> str:
    layers, all_layers = len(model.weights), sum(model.weights) + sum(model.cache)
    total = pipelines * (all_layers + model.embedding + model.head + count * OVERHEAD)
    sizes = ", ".join(map(gibibytes, sorted(free.values(), reverse=True)))
    copies = f"{pipelines} copies of " if pipelines > 1 else ""
    return (
        f"{copies}{name} in {count} stages would take {gibibytes(total)}: "
        f"{gibibytes(all_layers // layers)} for each of {layers} layers with its KV cache, "
        f"{gibibytes(OVERHEAD)} for each stage, {gibibytes(model.embedding)} for the embedding "
        f"and {gibibytes(model.head)} for the head. "
        + (f"The free memory by node is {sizes}" if free else "No node has a stage's resources")
        + "; add nodes, use more stages or a smaller KV cache, or first delete a version that runs"
    )
