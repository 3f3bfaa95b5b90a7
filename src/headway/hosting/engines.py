"""Starts the engine of a model's replica."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from headway.checkpoints import ModelMetadata, is_encoder
from headway.deployments.routing.table_cache import current_table_cache
from headway.deployments.specs import DeploymentKey
from headway.device.turn import SoleTurn, Turn
from headway.engine.async_engine import AsyncEngine
from headway.engine.devices import place
from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.engine.loading import LoadedModel, assemble, load
from headway.engine.options import EngineOptions
from headway.engine.speculation.draft_loading import load_draft_model, open_draft_model
from headway.exceptions import InvalidRequest
from headway.hosting.process import bind_to_device, device_lock, stage_devices
from headway.hosting.split.pipeline import SplitPipeline


async def start_engine(
    source: str | Path,
    settings: Mapping[str, Any],
    stages: Sequence[DeploymentKey] | None,
    timeout: float,
) -> AsyncEngine | AsyncEncoder:
    """`stages` is None for a whole model, and empty for an encoder that was asked to split."""
    options = EngineOptions(**settings)
    if stages:
        return AsyncEngine(await _load_split(source, options, stages, timeout))
    if stages is None:
        device = bind_to_device(*stage_devices(options.device, 1))
    else:  # the encoder runs whole on the first stage's device, without that stage's core limit
        first = str(options.device).partition(",")[0].strip()
        device = "cpu" if first.startswith("cpu:") else first
    options = replace(options, device=device)
    if not is_encoder(source):
        return AsyncEngine(load(source, options, partial(device_lock, options)))
    if options.draft_model:
        raise InvalidRequest(
            f"draft_model is for language models, and {os.fspath(source)!r} is an embedder or a "
            "reranker; leave the option out",
            "draft_model",
        )

    def start_encoder(device: str) -> AsyncEncoder:
        return AsyncEncoder(
            source,
            turn=device_lock(options, device),
            max_model_len=options.max_model_len,
            device=device,
            int8=bool(options.quantize),
            threads=options.threads,
            starvation_seconds=options.starvation_seconds,
            starvation_share=options.starvation_share,
        )

    encoder, _ = place(start_encoder, options.device, is_quantised=bool(options.quantize))
    return encoder


async def _load_split(
    source: str | Path, options: EngineOptions, stages: Sequence[DeploymentKey], timeout: float
) -> LoadedModel:
    turn: Turn = SoleTurn()
    if options.draft_model:  # it runs in this process, and takes turns with the first stage
        first, *_ = stage_devices(options.device, len(stages))
        turn = device_lock(options, bind_to_device(first if first.startswith("cpu") else "cpu"))
    table_cache = current_table_cache()
    await asyncio.to_thread(table_cache.fetch)
    pipeline = SplitPipeline(table_cache, stages, timeout, turn)
    metadata = await asyncio.to_thread(ModelMetadata.open, source)
    await asyncio.to_thread(pipeline.open)
    draft_model = None
    if name := options.draft_model:
        draft = await asyncio.to_thread(open_draft_model, name, metadata, "cpu")
        draft_model = await asyncio.to_thread(load_draft_model, draft, metadata, options, turn)
    return await asyncio.to_thread(assemble, metadata, options, pipeline, draft_model)
