"""All that a GGUF file holds, read into the same types as a folder of safetensors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from pydantic import Field

from headway.checkpoints.chat_template import ChatTemplate
from headway.checkpoints.generation import parse_generation_defaults
from headway.checkpoints.gguf.header import GgufHeader, read_header
from headway.checkpoints.gguf.names import OTHER_QUANTISATION, shard_name
from headway.checkpoints.gguf.vocabulary import read_vocabulary
from headway.checkpoints.layout import Layout, fits
from headway.checkpoints.quantised import SUPPORTED
from headway.checkpoints.source import Source
from headway.checkpoints.tensors import StoredTensor
from headway.checkpoints.tokenizer import Tokenizer
from headway.exceptions import CheckpointError
from headway.models.blocks.attention import Attention, LatentAttention, SlidingAttention
from headway.models.blocks.basic import Shapes
from headway.models.families import gguf_family
from headway.models.gguf import METADATA, inconsistent, section
from headway.models.parsing import ConfigModel, parse, unsupported
from headway.models.spec import LayerSpec, ModelSpec

_ROPE_FACTORS = "rope_freqs.weight"
_NO_TURN = 1e30
"""The factor by which the converter says that a pair of dimensions does not turn."""
_MISNAMED = "it is one part of a split model; name the parts NAME-00001-of-0000N.gguf and so on"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


class _Split(ConfigModel):
    no: int = 0
    count: int = 1


class _Template(ConfigModel):
    chat_template: str = ""
    for_tools: str = Field("", alias="chat_template.tool_use")


class GgufModel:
    """A model's settings and tokenizer, and the `TensorFiles` of its weights."""

    norm_offset = 0.0

    def __init__(self, source: Source, filename: str) -> None:
        filename = shard_name(filename, 0) or filename
        first = read_header(source.require(filename))
        metadata = first.metadata
        if _split(first).no:
            raise CheckpointError(_MISNAMED)
        self._family, reader = gguf_family(metadata)
        self._keys = reader.read(metadata)
        vocabulary = read_vocabulary(metadata)
        # Late, so that a file with a key or a vocabulary that is refused costs no more downloads.
        self._tensors = _list_tensors(source, filename, first)
        self.spec = self._describe(len(vocabulary.tokens))

        self.tokenizer = Tokenizer(vocabulary.tokenizer(), self.spec.vocab_size)
        texts = parse(_Template, section(metadata, "tokenizer."), METADATA)
        self.chat_template = ChatTemplate.of(
            texts.chat_template, vocabulary.special_tokens(), texts.for_tools
        )
        stated = {_SAMPLING.get(k, k): v for k, v in section(metadata, "general.sampling.").items()}
        defaults = parse_generation_defaults(stated, METADATA)
        self.generation = replace(
            defaults,
            eos_token_ids=vocabulary.end_ids(),
            fim_token_ids=vocabulary.fim_ids(),
            suppress_tokens=tuple(vocabulary.suppress_tokens),
        )

    def layout(self) -> Layout:
        places = {key: names.gguf for key, names in self._family.tensors.items()}
        return Layout(places, self._tensors, self._keys.fusions, self._keys.interleaves_rope)

    def embedding_and_head(self, embedding: str, head: str, stage: ModelSpec) -> tuple[str, str]:
        return embedding, head if head in self._tensors else embedding

    def check(self, wanted: Shapes, known: Shapes) -> Mapping[str, StoredTensor]:
        """Checks every stage's tensors, since all of the files are here."""
        layers, prefix = self._keys.layer_count, self.layout().layer_prefix
        drafts = tuple(map(prefix, range(layers, self._keys.block_count)))
        if drafts and not any(name.startswith(prefix(0)) for name in self._tensors):
            raise unsupported("a file with only a draft head", "choose the whole model's file")
        for name, shape in known.items():
            self._require(name, shape)
        for name in sorted(self._tensors.keys() - known.keys() - {_ROPE_FACTORS}):
            if not (name.startswith(drafts) or self._family.is_unused(name, layers)):
                raise unsupported(f"the tensor {name!r:.80}")
        return self._tensors

    def mismatch(self, cause: str) -> CheckpointError:
        return inconsistent(cause)

    def _describe(self, vocab_size: int) -> ModelSpec:
        keys = self._keys.model_copy(update={"tensor_names": frozenset(self._tensors)})
        fields = keys.config_fields(vocab_size) | {"model_type": self._family.model_type}
        spec = parse(self._family.config, fields, METADATA).describe()
        if _ROPE_FACTORS not in self._tensors:
            return spec
        return replace(spec, layers=tuple(map(self._with_rope_factors, spec.layers)))

    def _require(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise inconsistent(f"there is no tensor {name}")
        if tensor.dtype not in SUPPORTED:
            raise unsupported(f"the type {tensor.dtype} of {name}", OTHER_QUANTISATION)
        if not fits(tensor.shape, shape):
            raise inconsistent(f"{name} has the shape {tensor.shape}, not {shape}")
        return tensor

    def _with_rope_factors(self, layer: LayerSpec) -> LayerSpec:
        """The converter stores a scaling such as Llama 3's as a divisor for each frequency."""
        mixer = layer.mixer
        if isinstance(mixer, LatentAttention):
            raise unsupported(f"the tensor {_ROPE_FACTORS!r} with latent attention")
        if not isinstance(mixer, Attention) or mixer.rope is None:
            return layer
        if isinstance(mixer, SlidingAttention) and not self._keys.scales_sliding_rope:
            return layer
        plain = np.array(mixer.rope.frequencies, np.float32)
        factors = self._require(_ROPE_FACTORS, plain.shape).read_floats().ravel()
        if not (np.isfinite(factors) & (factors > 0)).all():
            raise inconsistent(f"{_ROPE_FACTORS} holds a factor that is not a positive number")
        frequencies = np.where(factors < _NO_TURN, plain / factors, 0)
        rope = replace(mixer.rope, frequencies=tuple(frequencies.tolist()))
        return replace(layer, mixer=replace(mixer, rope=rope))


def _split(header: GgufHeader) -> _Split:
    return parse(_Split, section(header.metadata, "split."), METADATA)


def _list_tensors(source: Source, filename: str, first: GgufHeader) -> dict[str, StoredTensor]:
    tensors, count = dict(first.tensors), _split(first).count
    for index in range(1, count):
        if not (name := shard_name(filename, index)):
            raise CheckpointError(_MISNAMED)
        header = read_header(source.require(name))
        if _split(header) != _Split(no=index, count=count) or tensors.keys() & header.tensors:
            raise CheckpointError(
                f"{name} is not part {index + 1} of the same {count}; download them all again"
            )
        tensors |= header.tensors
    return tensors
