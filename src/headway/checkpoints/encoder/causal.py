"""An embedder whose transformer is a language model without its head, as Qwen3-Embedding's is."""

from dataclasses import dataclass

from headway.checkpoints.architecture import ModelConfig, Weights


@dataclass(frozen=True)
class Causal:
    config: ModelConfig
    weights: Weights
