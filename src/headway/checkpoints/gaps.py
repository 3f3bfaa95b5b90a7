"""What a language model needs that Headway's own backends lack, and transformers may have."""

import os
from contextlib import suppress

from headway.checkpoints.config import read_config
from headway.checkpoints.documents import NotBuiltIn
from headway.checkpoints.opening import opened
from headway.exceptions import CheckpointError


def find_unsupported_feature(model: str | os.PathLike[str]) -> str | None:
    """Such as "the architecture 'gpt2'". None if there is none, or the model has other faults."""
    with suppress(CheckpointError), opened(model) as source:
        try:
            read_config(source)
        except NotBuiltIn as error:
            return error.what
    return None
