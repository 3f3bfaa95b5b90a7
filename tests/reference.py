"""The reference for every backend: transformers in float32."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def reference_model(model: str | os.PathLike[str]) -> Any:
    # Imported here, so that tests that need no reference do not wait for torch.
    import torch
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    config = AutoConfig.from_pretrained(model)
    has_text_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto = AutoModelForCausalLM if has_text_class else AutoModelForImageTextToText
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if hasattr(config, "quantization_config"):
        loaded, report = _expanded_mxfp4(Path(model), config, options)
    else:
        loaded, report = auto.from_pretrained(model, **options)
    for_images = "model.vision_tower.", "model.multi_modal_projector."
    missing = [name for name in report["missing_keys"] if not name.startswith(for_images)]
    assert not missing, "transformers has filled these in at random"
    return loaded.requires_grad_(False)


def _expanded_mxfp4(folder: Path, config: Any, options: dict[str, Any]) -> Any:
    """transformers loads MXFP4 only with accelerate, but can expand a tensor without it."""
    from safetensors.torch import load_file
    from transformers import GptOssForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    del config.quantization_config
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*packed)
    return GptOssForCausalLM.from_pretrained(None, config=config, state_dict=tensors, **options)


def reference_logprobs(model: str | os.PathLike[str], token_ids: Sequence[int]) -> np.ndarray:
    """(positions, vocab_size). Row i is the distribution of the token after `token_ids[i]`."""
    import torch

    logits = reference_model(model)(torch.tensor([list(token_ids)]), use_cache=False).logits
    return logits[0].log_softmax(-1).numpy()


def mean_kl(reference_logprobs: ArrayLike, logprobs: ArrayLike) -> float:
    """KL(reference || other) in nats, averaged over positions."""
    return float(kl_by_position(reference_logprobs, logprobs).mean())


def kl_by_position(reference_logprobs: ArrayLike, logprobs: ArrayLike) -> np.ndarray:
    expected, actual = _normalised(reference_logprobs), _normalised(logprobs)
    assert expected.shape == actual.shape
    return (np.exp(expected) * (expected - actual)).sum(-1)


def _normalised(logprobs: ArrayLike) -> np.ndarray:
    """In float64: an error in the total would go straight into the KL, and could hide a fault."""
    values = np.asarray(logprobs, np.float64)
    values = values - values.max(-1, keepdims=True)
    return values - np.log(np.exp(values).sum(-1, keepdims=True))
