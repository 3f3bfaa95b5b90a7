"""Small random checkpoints with the names and the layout of tensors that published models have.

Each family's module lists its `CASES`, and the tests that all families share run every one.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from headway.models.families import decoder_family
from headway.models.spec import ModelSpec
from tests.tiny import DTYPES, SIZES, TokenizerKind, write_folder

__all__ = ["SIZES", "Case", "Random", "all_cases", "describe", "distinct_cases"]

Config = dict[str, Any]


class Random:
    """Draws weights of sizes at which a wrong detail shows in the logits."""

    def __init__(self, seed: int) -> None:
        # The kept GGUF files hold these numbers, and only `RandomState` promises not to change.
        self.state = np.random.RandomState(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return np.float32(self.state.standard_normal(shape) * scale)

    def matrix(self, *shape: int, gain: float = 1.0) -> np.ndarray:
        """The last axis is the inputs. With a `gain` of 1, outputs are as large as inputs."""
        return self.normal(*shape, scale=gain / shape[-1] ** 0.5)

    def norm(self, size: int) -> np.ndarray:
        return np.float32(self.state.uniform(0.6, 1.4, size))

    def ends(
        self, config: Config, prefix: str = "model.", *, norm_offset: float = 0, gain: float = 2.5
    ) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors before and after the layers."""
        shape = config["vocab_size"], config["hidden_size"]
        yield f"{prefix}embed_tokens.weight", self.matrix(*shape, gain=gain)
        yield f"{prefix}norm.weight", self.norm(shape[1]) - norm_offset
        if not config["tie_word_embeddings"]:
            yield "lm_head.weight", self.matrix(*shape, gain=2.5)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    config: Config
    """config.json. In a multimodal model's, the language model's fields are in `text_config`."""
    tensors: Callable[[Config, Random], Iterable[tuple[str, np.ndarray]]]
    """Given the language model's fields."""
    seed: int = 0

    def __str__(self) -> str:
        return self.name

    @property
    def text_config(self) -> Config:
        return self.config.get("text_config", self.config)

    @property
    def gguf(self) -> Path:
        """Where the file that llama.cpp's converter wrote of this case is, if it is kept."""
        return Path(__file__).parent / "gguf" / f"{self.name}.gguf"

    def changed(self, name: str, **fields: Any) -> "Case":
        """A case with other values in the language model's fields."""
        text = self.text_config | fields
        if "text_config" not in self.config:
            return replace(self, name=name, config=text)
        outer = {key: value for key, value in fields.items() if key in self.config}
        return replace(self, name=name, config=self.config | outer | {"text_config": text})

    def write(
        self,
        folder: Path,
        *,
        dtype: str = "bfloat16",
        shards: int = 1,
        tokenizer: TokenizerKind = "bytelevel",
    ) -> Path:
        """Tensors of integers keep their type."""
        tensors = {
            name: array.astype(array.dtype if array.dtype.kind in "iu" else DTYPES[dtype], "C")
            for name, array in self.tensors(self.text_config, Random(self.seed))
        }
        return write_folder(folder, self.config | {"dtype": dtype}, tensors, shards, tokenizer)


def describe(config: Config) -> ModelSpec:
    return decoder_family(config).read_config(config).describe()


@cache
def all_cases() -> tuple[Case, ...]:
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return tuple(case for module in modules for case in getattr(module, "CASES", ()))


@cache
def distinct_cases() -> tuple[Case, ...]:
    """For slower tests: the cases that have a block, or use an option, that none before does."""
    seen, cases = set(), []
    for case in all_cases():
        features = {*_features(describe(case.config))}
        if features - seen:
            seen |= features
            cases.append(case)
    return tuple(cases)


def _features(value: object) -> Iterator[tuple[type, str]]:
    for item in value if isinstance(value, tuple) else [value]:
        for field in fields(item) if is_dataclass(item) else ():
            if (inner := getattr(item, field.name)) != field.default:
                yield type(item), field.name
                yield from _features(inner)
