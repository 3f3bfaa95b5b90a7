"""BERT, and RoBERTa and XLM-RoBERTa, which number positions and name their classifier otherwise."""

import math
from functools import partial
from typing import Any

from pydantic import Field, PositiveFloat

from headway.models.blocks.attention import Attention
from headway.models.blocks.basic import LayerNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.family import Family, HFConfig, Names, read_activation
from headway.models.parsing import Size, unsupported
from headway.models.spec import Classifier, Embedding, LayerSpec, ModelSpec

_NEUTRAL_VALUES = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": {},
    "auto_map": {},  # the model's own code, which may compute anything under a familiar name
}
_EMBEDDER_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining")


class BertConfig(HFConfig):
    neutral_values = _NEUTRAL_VALUES

    max_position_embeddings: int = Field(512, gt=0, le=2**14)
    type_vocab_size: Size = 2
    pad_token_id: int | None = Field(1, ge=0)
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: str = "gelu"
    id2label: dict[str, Any] | None = None
    num_labels: int = 2
    # An encoder uses neither of these, so any value is accepted.
    tie_word_embeddings: Any = False
    eos_token_id: Any = None

    def describe(self) -> ModelSpec:
        heads, head_dim = self.num_attention_heads, self._head_dim()
        norm = LayerNorm(self.layer_norm_eps)
        mixer = Attention(
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            scale=1 / math.sqrt(head_dim),
            causal=False,
            qkv_bias=True,
            o_bias=True,
        )
        activation = read_activation(self.hidden_act, gated=False)
        ffn = Dense(self.intermediate_size, activation, gated=False, bias=True)
        positions = self.max_position_embeddings
        padding = None if self.model_type == "bert" else self.pad_token_id
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_len=positions if padding is None else positions - padding - 1,
            embedding=Embedding(
                self.vocab_size,
                segments=self.type_vocab_size,
                positions=positions,
                padding_token=padding,
                norm=norm,
            ),
            layers=(LayerSpec(mixer, ffn, after_sum=norm),) * self.num_hidden_layers,
            classifier=self._classifier(),
        )

    def _head_dim(self) -> int:
        for name in ("hidden_size", "intermediate_size"):
            if getattr(self, name) % 32:
                raise unsupported(f"{name}={getattr(self, name)}", "it must be a multiple of 32")
        size = self.hidden_size / self.num_attention_heads
        if size % 16 or size > 256:
            raise unsupported(f"a head size of {size:g}", "it must be a multiple of 16, up to 256")
        return int(size)

    def _classifier(self) -> Classifier | None:
        architecture = self.architectures[0] if self.architectures else "Model"
        if architecture.endswith(_EMBEDDER_SUFFIXES):
            return None
        if not architecture.endswith("ForSequenceClassification"):
            raise unsupported(
                f"the architecture {architecture!r:.60}",
                "choose an embedder (...Model) or a cross-encoder (...ForSequenceClassification)",
            )
        labels = len(self.id2label) if self.id2label else self.num_labels
        if labels != 1:
            raise unsupported(
                f"a classifier with {labels} labels", "choose a cross-encoder with one"
            )
        return Classifier()


_TENSORS = {
    "embedding.tokens": Names("embeddings.word_embeddings"),
    "embedding.positions": Names("embeddings.position_embeddings"),
    "embedding.segments": Names("embeddings.token_type_embeddings"),
    "embedding.norm": Names("embeddings.LayerNorm"),
    "layer": Names("encoder.layer.{}"),
    "mixer.q": Names("attention.self.query"),
    "mixer.k": Names("attention.self.key"),
    "mixer.v": Names("attention.self.value"),
    "mixer.o": Names("attention.output.dense"),
    "mixer.after_sum": Names("attention.output.LayerNorm"),
    "ffn.up": Names("intermediate.dense"),
    "ffn.down": Names("output.dense"),
    "ffn.after_sum": Names("output.LayerNorm"),
    "classifier.dense": Names("pooler.dense"),
    "classifier.out": Names("classifier"),
}
_ROBERTA_TENSORS = _TENSORS | {
    "classifier.dense": Names("classifier.dense"),
    "classifier.out": Names("classifier.out_proj"),
}
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}


def _canonical_name(name: str) -> str:
    """A model that was saved with a head prefixes its other tensors with the family's name."""
    module, _, suffix = name.removeprefix("bert.").removeprefix("roberta.").rpartition(".")
    return f"{module}.{_OLD_SUFFIXES.get(suffix, suffix)}"


_family = partial(Family, config=BertConfig, is_encoder=True, canonical_name=_canonical_name)

FAMILIES = (
    _family("bert", tensors=_TENSORS, tokenizer_class="BertTokenizer"),
    _family("roberta", tensors=_ROBERTA_TENSORS, tokenizer_class="RobertaTokenizer"),
    _family("xlm-roberta", tensors=_ROBERTA_TENSORS, tokenizer_class="XLMRobertaTokenizer"),
)
