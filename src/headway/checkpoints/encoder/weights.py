"""An encoder's tensors under the names and in the layout that backends use."""

from collections.abc import Mapping
from typing import NamedTuple

from headway.checkpoints.encoder.architecture import (
    Affine,
    Dense,
    Embeddings,
    EncoderConfig,
    EncoderLayer,
    Head,
)
from headway.checkpoints.source import Source
from headway.checkpoints.tensors import (
    DTYPES,
    StoredTensor,
    list_tensors,
    mismatch,
    read_floats,
    read_stacked,
    require_tensor,
)

_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}


class _StoredAffine(NamedTuple):
    """Several tensors are stacked, in order."""

    weights: list[StoredTensor]
    biases: list[StoredTensor]

    def read(self) -> Affine:
        return Affine(read_floats(self.weights), read_floats(self.biases))


class EncoderWeights:
    """Checks every tensor, and holds none: each call reads new arrays, which the caller owns."""

    def __init__(self, source: Source, config: EncoderConfig) -> None:
        self._config = config
        self._stored = _canonical(list_tensors(source))
        rows = {
            "word": config.vocab_size,
            "position": config.num_positions,
            "token_type": config.num_segments,
        }
        self._tables = [
            require_tensor(
                self._stored, f"embeddings.{name}_embeddings.weight", (size, config.hidden_size)
            )
            for name, size in rows.items()
        ]
        self.table_nbytes = sum(x.size * DTYPES[x.dtype].itemsize for x in self._tables)
        self._layers = [self._find_layer(index) for index in range(config.num_layers)]
        self._final_norm = self._norm_before(config.num_layers)
        if f"encoder.layer.{config.num_layers}.output.dense.weight" in self._stored:
            raise mismatch(f"the weights hold more than {config.num_layers} layers")

    def embeddings(self) -> Embeddings:
        """The tokens' table stays in its own type, since it can be most of a model."""
        tokens, positions, segments = self._tables
        return Embeddings(read_stacked([tokens]), read_floats([positions]), read_floats([segments]))

    def layer(self, index: int) -> EncoderLayer:
        return EncoderLayer(*(part.read() for part in self._layers[index]))

    def final_norm(self) -> Affine:
        return self._final_norm.read()

    def classifier(self) -> Head:
        """A cross-encoder's head, which the families spell differently and compute alike."""
        hidden = self._config.hidden_size
        dense, out = "classifier.dense", "classifier.out_proj"
        if self._config.family == "bert":
            dense, out = "pooler.dense", "classifier"
        steps = (
            Dense(self._find((hidden, hidden), dense).read(), tanh=True),
            Dense(self._find((1, hidden), out).read(), tanh=False),
        )
        return Head(("cls",), steps, dimensions=1)

    def _find_layer(self, index: int) -> list[_StoredAffine]:
        hidden, inner = self._config.hidden_size, self._config.intermediate_size
        layer = f"encoder.layer.{index}"
        projections = [f"{layer}.attention.self.{name}" for name in ("query", "key", "value")]
        return [
            self._norm_before(index),
            self._find((hidden, hidden), *projections),
            self._find((hidden, hidden), f"{layer}.attention.output.dense"),
            self._find((hidden,), f"{layer}.attention.output.LayerNorm"),
            self._find((inner, hidden), f"{layer}.intermediate.dense"),
            self._find((hidden, inner), f"{layer}.output.dense"),
        ]

    def _norm_before(self, index: int) -> _StoredAffine:
        owner = f"encoder.layer.{index - 1}.output" if index else "embeddings"
        return self._find((self._config.hidden_size,), f"{owner}.LayerNorm")

    def _find(self, shape: tuple[int, ...], *names: str) -> _StoredAffine:
        return _StoredAffine(
            [require_tensor(self._stored, f"{name}.weight", shape) for name in names],
            [require_tensor(self._stored, f"{name}.bias", shape[:1]) for name in names],
        )


def _canonical(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Names as a bare model has them today: one with a head prefixes its family."""
    renamed = {}
    for name, tensor in stored.items():
        stem, _, suffix = name.removeprefix("bert.").removeprefix("roberta.").rpartition(".")
        renamed[f"{stem}.{_OLD_SUFFIXES.get(suffix, suffix)}"] = tensor
    return renamed
