"""Opens the model that `--draft-model` names, checks that it suits its target, and loads it."""

import os
from dataclasses import replace
from itertools import zip_longest

from headway.backends.cpu import CpuBackend
from headway.backends.cpu.memory import WORKING_MEMORY, cache_layout, default_budget
from headway.backends.interface import BackendOptions
from headway.checkpoints import Checkpoint, ModelMetadata, is_encoder
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.device.machine import available_memory
from headway.device.turn import Turn
from headway.engine.calibration import calibrate
from headway.engine.options import EngineOptions
from headway.engine.pipeline import LocalPipeline, Stage
from headway.engine.speculation.draft_model import MAX_SEQUENCES, DraftModel
from headway.exceptions import CheckpointError, InvalidRequest

MAX_DIFFERENT_TOKENS = 0.01
"""As a share of the vocabulary. Models of one family name their reserved tokens differently."""
CACHE_SHARE = 0.25
"""Its KV cache comes on top of the target's, and has this share of the budget of a model alone."""


def open_draft_model(
    name: str | os.PathLike[str], target: ModelMetadata, device: str
) -> Checkpoint:
    """Reads no weights. Those that are not quantised will be rounded to int8, which halves the cost
    of a draft and hardly changes its tokens. Four bits lose more tokens than they save time."""
    if not device.startswith("cpu"):
        raise _refusal(name, f"needs its target on a CPU, not on {device}; set device to cpu")
    try:
        if is_encoder(name):
            raise _refusal(name, "is an embedder or a reranker; choose a language model")
        if feature := find_unsupported_feature(name):
            raise _refusal(name, f"has {feature}, which is not built in; choose another")
        checkpoint = Checkpoint.open(name)
    except CheckpointError as error:
        raise CheckpointError(f"draft_model: {error}") from error.__cause__
    _check_vocabulary(checkpoint, target)
    return checkpoint.as_int8()


def draft_memory(checkpoint: Checkpoint, options: EngineOptions) -> int:
    """The bytes that a draft model needs at least."""
    return checkpoint.weights.nbytes + WORKING_MEMORY + _least_cache(checkpoint, options)


def load_draft_model(
    checkpoint: Checkpoint, target: ModelMetadata, options: EngineOptions, turn: Turn
) -> DraftModel:
    """Call it once the target has loaded, so that the cache is sized by what that leaves."""
    tokenizers = checkpoint.tokenizer, target.tokenizer
    wanted = BackendOptions(
        max_model_len=min(checkpoint.max_len, options.max_model_len or target.max_len),
        max_num_seqs=min(options.max_num_seqs, MAX_SEQUENCES),
        kv_cache_memory=_least_cache(checkpoint, options),
        num_tokens=min(each.num_tokens for each in tokenizers),
        unused_tokens=(*target.tokenizer.unused_tokens, *target.generation.suppress_tokens),
        threads=options.threads,
        kv_cache_dtype=options.kv_cache_dtype,
    )
    if options.kv_cache_memory is None:
        left = int(CACHE_SHARE * (available_memory() - draft_memory(checkpoint, options)))
        layout = cache_layout(checkpoint.spec.layers, options.kv_cache_dtype)
        wanted = replace(wanted, kv_cache_memory=default_budget(layout, left, wanted))
    backend = CpuBackend(checkpoint, wanted, turn=turn)
    max_len = min(wanted.max_model_len, backend.capacity.num_tokens)
    cost = calibrate(
        LocalPipeline(Stage(backend, turn, is_last=True)),
        max_model_len=max_len,
        max_num_seqs=wanted.max_num_seqs,
        vocab_size=checkpoint.vocab_size,
    )
    return DraftModel(backend, turn, cost, max_len=max_len, vocab_size=checkpoint.vocab_size)


def _least_cache(checkpoint: Checkpoint, options: EngineOptions) -> int:
    share = int(CACHE_SHARE * (options.kv_cache_bytes() or 0))
    return max(share, cache_layout(checkpoint.spec.layers, options.kv_cache_dtype).bytes_for(1))


def _check_vocabulary(draft: ModelMetadata, target: ModelMetadata) -> None:
    tokens = draft.tokenizer.all_token_bytes(), target.tokenizer.all_token_bytes()
    pairs = list(zip_longest(*tokens, fillvalue=b""))
    different = [token for token, (own, wanted) in enumerate(pairs) if own != wanted]
    if len(different) > MAX_DIFFERENT_TOKENS * len(pairs):
        raise _refusal(
            draft.name,
            f"has another vocabulary than {target.name!r}: {len(different):,} of {len(pairs):,} "
            "tokens differ; choose a smaller model of the same family",
        )


def _refusal(name: str | os.PathLike[str], cause: str) -> InvalidRequest:
    return InvalidRequest(f"draft_model {os.fspath(name)!r} {cause}", "draft_model")
