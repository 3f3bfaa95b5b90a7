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
from pydantic import AliasChoices, Field

from headway.checkpoints.chat_template import read_chat_template
from headway.checkpoints.checkpoint import ModelMetadata, opened
from headway.checkpoints.generation import read_generation_defaults
from headway.checkpoints.safetensors import list_tensors, mismatch
from headway.checkpoints.source import Folder, Source, read_object
from headway.checkpoints.tensors import StoredTensor
from headway.checkpoints.tokenizer import Tokenizer, load_tokenizer
from headway.checkpoints.tokenizer_config import TokenizerConfig, read_tokenizer_config
from headway.exceptions import CheckpointError, HeadwayError
from headway.models.parsing import ConfigModel, VocabSize, parse, refuse_options, unsupported

DEFAULT_MAX_LEN = 8192
"""For a model that states no limit, as recurrent ones do."""

_LENGTHS = ("max_position_embeddings", "max_seq_len")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_NEUTRAL_VALUES: dict[str, object] = {
    "transformers_weights": None,  # names a file to load, which may be pickled
    "quantization_config": {},  # this and the next two may fetch kernels from the hub
    "experts_implementation": None,
    "_experts_implementation": None,
}
_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class TransformersCheckpoint(ModelMetadata):
    """A language model that falls back to transformers."""

    is_shortened: bool
    """Whether the model could go on past `max_len`, by changing its RoPE frequencies."""
    num_parameters: int
    dtype: torch.dtype
    """Of the largest tensor."""
    _config: Any
    _load_args: Mapping[str, Any]

    @staticmethod
    def open(
        model: str | os.PathLike[str], *, trust_remote_code: bool = False
    ) -> "TransformersCheckpoint":
        """Downloads and checks the files, and reads no tensor. Raises `CheckpointError`."""
        with opened(model) as source:
            _check_fields(source, trust_remote_code)
            load_args = _load_args(source, trust_remote_code)
            with _quietly("read config.json"):
                config = transformers.AutoConfig.from_pretrained(**load_args)
            _check_config(config, trust_remote_code)
            text_config = config.get_text_config(decoder=True)
            stated = {name: getattr(text_config, name, None) for name in _Sizes.model_fields}
            sizes = parse(_Sizes, stated, "config.json")
            settings = read_tokenizer_config(source)
            tokenizer = _read_tokenizer(source, settings, sizes.vocab_size)
            template = read_chat_template(source, settings)
            generation = read_generation_defaults(source, sizes.eos_token_id, tokenizer, settings)
            # Last, so that a model that will be refused costs no long download.
            tensors = _list_weights(source)
        longest = _stated_length(text_config)
        limit = min(_dynamic_rope_limits(text_config, longest), default=None)
        return TransformersCheckpoint(
            name=source.name,
            vocab_size=sizes.vocab_size,
            max_len=limit or longest,
            tokenizer=tokenizer,
            chat_template=template,
            generation=generation,
            is_shortened=limit is not None,
            num_parameters=sum(tensor.size for tensor in tensors),
            dtype=_HALVES.get(max(tensors, key=lambda tensor: tensor.size).dtype, torch.float32),
            _config=config,
            _load_args=load_args,
        )

    def build(self, dtype: torch.dtype) -> Any:
        """The model, on the CPU. Raises `CheckpointError` if its weights do not fit its config."""
        # The fused attention would skip this option silently.
        caps = getattr(self._config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        factory: Any = transformers.AutoModelForCausalLM
        with self.explaining("load the weights"):
            model, report = factory.from_pretrained(
                **self._load_args,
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
        """Turns what transformers raises in the block into one line that names the model."""
        try:
            with _quietly(doing):
                yield
        except CheckpointError as error:
            raise CheckpointError(f"cannot load {self.name!r}: {error}") from error.__cause__

    def _check_weights(self, model: Any, report: Mapping[str, Any]) -> None:
        """Refuses missing and misshapen tensors, which transformers would fill at random."""
        if missing := report["missing_keys"]:
            raise mismatch(f"the weights lack {min(missing)}")
        if misshapen := report["mismatched_keys"]:
            name, stored, expected = min(misshapen)
            raise mismatch(f"{name} has the shape {tuple(stored)}, not {tuple(expected)}")
        if self._config.get_text_config(decoder=True) is not self._config:
            return  # the parts for images and sound are left over
        own = dict(model.named_parameters())
        # A draft layer follows the model's own, and transformers does not build it.
        has_draft = getattr(self._config, "num_nextn_predict_layers", 0)
        draft = f"model.layers.{self._config.num_hidden_layers}." if has_draft else ()
        # Older checkpoints also store attention masks and frequencies, which are harmless.
        for name in sorted(key for key in report["unexpected_keys"] if not key.startswith(draft)):
            if name.endswith(".weight") or f"{name.rpartition('.')[0]}.weight" in own:
                raise mismatch(f"the weights hold {name}, which the model has no place for")


class _ArchitectureFields(ConfigModel):
    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    layers: int = Field(1, le=1024, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))


class _Sizes(ConfigModel):
    vocab_size: VocabSize
    eos_token_id: list[int] | int | None = None


def _check_fields(source: Source, trust_remote_code: bool) -> None:
    """Checks config.json before transformers reads it, which may run the model's own code."""
    stated = read_object(source.require("config.json"))
    fields = parse(_ArchitectureFields, stated, "config.json")
    refuse_options(stated, _NEUTRAL_VALUES)

    if "AutoModelForCausalLM" in (fields.auto_map or {}):
        if trust_remote_code:
            return
        if fields.model_type not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                f"the architecture {fields.model_type!r:.60} needs the Python code that comes with "
                "the model; read that code, then pass --trust-remote-code (trust_remote_code=True)"
            )
    if fields.model_type not in transformers.CONFIG_MAPPING:
        raise unsupported(
            f"the architecture {fields.model_type!r:.60}",
            f"transformers {transformers.__version__} lacks it too, so try a newer one",
        )
    if fields.architectures and not any(x.endswith(_GENERATORS) for x in fields.architectures):
        raise _not_causal(fields.architectures[0])


def _check_config(config: Any, trust_remote_code: bool) -> None:
    has_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or not (has_code or is_known):
        raise _not_causal(config.model_type)


def _stated_length(text_config: Any) -> int:
    lengths = (getattr(text_config, name, None) for name in _LENGTHS)
    return next((n for n in lengths if isinstance(n, int) and n > 1), DEFAULT_MAX_LEN)


def _dynamic_rope_limits(text_config: Any, longest: int) -> Iterator[int]:
    """The lengths past which RoPE frequencies follow the longest sequence in a pass. A reply would
    then depend on the rest of its batch, and on where its prompt was cut into chunks."""
    stated = getattr(text_config, "rope_parameters", None) or {}
    for rope in (stated, *(each for each in stated.values() if isinstance(each, dict))):
        if rope.get("rope_type") == "dynamic":
            yield longest
        elif rope.get("rope_type") == "longrope":
            yield min(longest, rope.get("original_max_position_embeddings", longest))


def _not_causal(architecture: str) -> CheckpointError:
    return unsupported(
        f"the architecture {architecture!r:.60}", "choose a causal language model (...ForCausalLM)"
    )


def _load_args(source: Source, trust_remote_code: bool) -> dict[str, Any]:
    """The arguments of `from_pretrained`, which let it download nothing but trusted code."""
    folder = source.require("config.json").parent
    if trust_remote_code and not isinstance(source, Folder):
        place = {"pretrained_model_name_or_path": source.name, "revision": folder.name}
    else:
        place = {"pretrained_model_name_or_path": str(folder)}
    return {**place, "trust_remote_code": trust_remote_code}


def _read_tokenizer(source: Source, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    """Asks transformers for the tokenizer, since each of its many classes cuts text its own way.

    Uses tokenizer.json as it is if the class needs other libraries or files, or does not fit.
    """
    older = ("vocab.json", "merges.txt")  # transformers can build a tokenizer from these too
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
