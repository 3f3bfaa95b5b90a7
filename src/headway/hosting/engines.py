"""Starts the engine of a model's replica."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.checkpoints import Outline, is_encoder
from headway.deployments.directory import current_directory
from headway.deployments.seats import Seat
from headway.deployments.specs import Key
from headway.encoders.async_encoder import AsyncEncoder
from headway.hosting.devices import occupy, one_for_each
from headway.hosting.split.pipeline import SplitPipeline
from headway.llm.async_engine import AsyncEngine
from headway.llm.loading import LoadedModel, assemble, load
from headway.llm.options import EngineOptions
from headway.runtime.session import current_backend


async def start_engine(
    source: str | Path, settings: Mapping[str, Any], stages: Sequence[Key] | None, timeout: float
) -> AsyncEngine | AsyncEncoder:
    """`stages` is empty for an encoder that was asked to split, and None if nothing was asked."""
    options = EngineOptions(**settings)
    if stages:
        return AsyncEngine(await _over_stages(source, options, stages, timeout))
    device = "cpu" if stages is not None else occupy(*one_for_each(options.device, 1))
    scratch, starvation = (
        current_backend().scratch,
        (options.starvation_seconds, options.starvation_share),
    )
    if is_encoder(source):  # these run on the CPU, whatever the language models beside them use
        return AsyncEncoder(
            source,
            turn=Seat(scratch, "cpu", *starvation),
            max_model_len=options.max_model_len,
            int8=bool(options.quantize),
            starvation_seconds=options.starvation_seconds,
            starvation_share=options.starvation_share,
        )
    options = replace(options, device=device)
    return AsyncEngine(load(source, options, lambda chosen: Seat(scratch, chosen, *starvation)))


async def _over_stages(
    source: str | Path, options: EngineOptions, stages: Sequence[Key], timeout: float
) -> LoadedModel:
    directory = current_directory()
    await asyncio.to_thread(directory.fetch)
    pipeline = SplitPipeline(directory, stages, timeout)
    outline = await asyncio.to_thread(Outline.open, source)
    await asyncio.to_thread(pipeline.open)
    return await asyncio.to_thread(assemble, outline, options, pipeline)
