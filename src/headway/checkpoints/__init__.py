"""Configs, weights and tokenizers, from a name on the Hugging Face hub, a folder or a file."""

from headway.checkpoints.architecture import Weights
from headway.checkpoints.checkpoint import Checkpoint, ModelMetadata
from headway.checkpoints.encoder.checkpoint import EncoderCheckpoint, is_encoder
from headway.checkpoints.tokenizer import Tokenizer

__all__ = ["Checkpoint", "EncoderCheckpoint", "ModelMetadata", "Tokenizer", "Weights", "is_encoder"]
