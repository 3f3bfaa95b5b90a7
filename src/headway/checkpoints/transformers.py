"""A checkpoint whose layers only transformers can build. Importing this imports torch."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from logging import CRITICAL
from typing import Any

import torch
import transformers

from headway.checkpoints.chat_template import read_chat_template
from headway.checkpoints.checkpoint import ModelMetadata
from headway.checkpoints.generation import read_generation_defaults
from headway.checkpoints.opening import opened
from headway.checkpoints.safetensors import list_tensors, mismatch
from headway.checkpoints.source import Folder, Source
from headway.checkpoints.tensors import StoredTensor
from headway.checkpoints.tokenizer import Tokenizer, load_tokenizer
from headway.checkpoints.tokenizer_config import TokenizerConfig, read_tokenizer_config
from headway.checkpoints.transformers_config import Extent, check_config, check_fields, read_extent
from headway.exceptions import CheckpointError, HeadwayError
from headway.models.parsing import unsupported

_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class TransformersCheckpoint(ModelMetadata):
    config: Extent
    is_shortened: bool
    """Whether the model could go on past `max_len`, by changing its RoPE frequencies."""
    num_parameters: int
    dtype: torch.dtype
    """Of the largest tensor."""
    _config: Any
    _whereabouts: Mapping[str, Any]

    @staticmethod
    def open(
        model: str | os.PathLike[str], *, trust_remote_code: bool = False
    ) -> "TransformersCheckpoint":
        """Downloads and checks the files, and reads no tensor. Raises `CheckpointError`."""
        with opened(model) as source:
            check_fields(source, trust_remote_code)
            whereabouts = _whereabouts(source, trust_remote_code)
            with _quietly("read config.json"):
                config = transformers.AutoConfig.from_pretrained(**whereabouts)
            check_config(config, trust_remote_code)
            extent = read_extent(config)
            tokenizer_config = read_tokenizer_config(source)
            tokenizer = _read_tokenizer(source, tokenizer_config, extent.vocab_size)
            template = read_chat_template(source, tokenizer_config)
            defaults = read_generation_defaults(
                source, extent.eos_token_id, tokenizer, tokenizer_config
            )
            # Last, so that a model that will be refused costs no long download.
            tensors = _list_weights(source)
        dtype = _HALVES.get(max(tensors, key=lambda tensor: tensor.size).dtype, torch.float32)
        size = sum(tensor.size for tensor in tensors)
        return TransformersCheckpoint(
            source.name,
            extent.vocab_size,
            extent.max_len,
            tokenizer,
            template,
            defaults,
            extent,
            extent.is_shortened,
            size,
            dtype,
            config,
            whereabouts,
        )

    def build(self, dtype: torch.dtype) -> Any:
        """The model, on the CPU. Raises `CheckpointError` if its weights do not fit its config."""
        # The fused attention would skip this option without a word.
        caps = getattr(self._config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        factory: Any = transformers.AutoModelForCausalLM
        with self.explaining("load the weights"):
            model, report = factory.from_pretrained(
                **self._whereabouts,
                config=self._config,
                dtype=dtype,
                use_safetensors=True,
                attn_implementation="eager" if caps else None,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            self._check_weights(model, report)
        return model.requires_grad_(False)

    @contextmanager
    def explaining(self, doing: str) -> Iterator[None]:
        """What transformers raises in the block becomes one line, which names the model."""
        try:
            with _quietly(doing):
                yield
        except CheckpointError as error:
            raise CheckpointError(f"cannot load {self.name!r}: {error}") from error.__cause__

    def _check_weights(self, model: Any, report: Mapping[str, Any]) -> None:
        """transformers would put random numbers in the gaps."""
        if missing := report["missing_keys"]:
            raise mismatch(f"the weights lack {min(missing)}")
        if misshapen := report["mismatched_keys"]:
            name, stored, expected = min(misshapen)
            raise mismatch(f"{name} has the shape {tuple(stored)}, not {tuple(expected)}")
        if self._config.get_text_config(decoder=True) is not self._config:
            return  # the parts for images and sound are left over
        own = dict(model.named_parameters())
        # So are the attention masks and frequencies that older checkpoints store.
        for name in sorted(report["unexpected_keys"]):
            if name.endswith(".weight") or f"{name.rpartition('.')[0]}.weight" in own:
                raise mismatch(f"the weights hold {name}, which the model has no place for")


def _whereabouts(source: Source, trust_remote_code: bool) -> dict[str, Any]:
    """The arguments of `from_pretrained`. It may fetch nothing but code that is trusted."""
    folder = source.require("config.json").parent
    if trust_remote_code and not isinstance(source, Folder):
        place = {"pretrained_model_name_or_path": source.name, "revision": folder.name}
    else:
        place = {"pretrained_model_name_or_path": str(folder)}
    return {**place, "trust_remote_code": trust_remote_code}


def _read_tokenizer(source: Source, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    """transformers makes it, since each of its many classes has its own way to cut text.

    tokenizer.json serves where the class needs other libraries or files, or does not suit it.
    """
    older = ("vocab.json", "merges.txt")  # of which transformers makes what tokenizer.json holds
    has_file = source.find_if_known("tokenizer.json") is not None
    if has_file or all(map(source.find_if_known, older)):
        folder = source.require("config.json").parent
        with suppress(CheckpointError) if has_file else nullcontext():
            with _quietly("read vocab.json and merges.txt"):
                made = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                inner = made.backend_tokenizer
            tokenizer = Tokenizer(inner, vocab_size)
            fits = inner.get_vocab_size(with_added_tokens=False) <= vocab_size
            if fits and "a b" in tokenizer.decode(
                tokenizer.encode("a b", add_special_tokens=False)
            ):
                return tokenizer
    return load_tokenizer(source.require("tokenizer.json"), config, vocab_size)


def _list_weights(source: Source) -> list[StoredTensor]:
    tensors = list(list_tensors(source).values())
    if not tensors:
        raise mismatch("the weights hold no tensors")
    for tensor in tensors:
        # transformers goes by a shard's name, and would unpickle any other.
        if tensor.path.suffix != ".safetensors":
            raise unsupported(f"the shard {tensor.path.name}", "its name must end in .safetensors")
    return tensors


@contextmanager
def _quietly(doing: str) -> Iterator[None]:
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (HeadwayError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # hundreds of models raise whatever they like
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise CheckpointError(
            f"transformers {transformers.__version__} could not {doing} ({cause:.300}); "
            "check the model's files, or choose another model"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
