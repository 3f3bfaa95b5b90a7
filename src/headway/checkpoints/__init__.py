"""Configs, weights and tokenizers, from a name on the Hugging Face hub, a folder or a file.

Nothing here knows a model family. `headway.models` says what each family's files should hold.
"""

from headway.checkpoints.checkpoint import Checkpoint, ModelMetadata
from headway.checkpoints.encoder.checkpoint import EncoderCheckpoint, is_encoder
from headway.checkpoints.tokenizer import Tokenizer
from headway.checkpoints.weights import Weights

__all__ = ["Checkpoint", "EncoderCheckpoint", "ModelMetadata", "Tokenizer", "Weights", "is_encoder"]
