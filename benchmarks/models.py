"""The comparison's models: their files, and the work that a token takes."""

import shutil
from pathlib import Path

from benchmarks.install import quantised_file
from benchmarks.locations import MODEL, PEER_MODEL
from benchmarks.machine import Limits
from benchmarks.plan import Model

DENSE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The dense model's shape.
LAYERS, WIDTH, MLP_WIDTH = 24, 2048, 8192
LAYER_WEIGHTS = LAYERS * WIDTH * (4 * WIDTH + 3 * MLP_WIDTH)
CACHED_VALUES = LAYERS * 2 * WIDTH
"""For each position. A query takes one multiplication for each that it sees."""


def file_of(model: Model) -> Path:
    """As llama.cpp's own tools write it."""
    match model:
        case Model.DENSE:
            return quantised_file(DENSE, "Q4_K_M")
        case Model.Q8:
            return quantised_file(DENSE, "Q8_0")
        case Model.BF16:
            return quantised_file(DENSE, "BF16")
        case Model.EXPERTS:
            return quantised_file(EXPERTS, "Q4_K_M")
        case Model.HYBRID:
            return quantised_file("random-qwen3.5-0.8b", "Q4_K_M", _write_hybrid, "--no-mtp")


def draft_file() -> Path:
    return quantised_file(MODEL, "Q8_0")


def has_limits(model: Model) -> bool:
    return model in (Model.DENSE, Model.Q8, Model.BF16)


def stream_limit(model: Model, context: int, limits: Limits) -> float:
    """Tokens a second. Each reads the whole file, and the 16-bit KV cache of its context."""
    return limits.read_bytes / (file_of(model).stat().st_size + 2 * CACHED_VALUES * context)


def prefill_limit(model: Model, tokens: int, limits: Limits) -> float:
    """Tokens a second. The average token attends to half of the prompt."""
    products = limits.bf16_products if model is Model.BF16 else limits.int8_products
    return 1 / (LAYER_WEIGHTS / products + CACHED_VALUES * tokens / 2 / limits.fp32_products)


def _write_hybrid(folder: Path) -> None:
    """Qwen3.5-0.8B's shape with random weights, which cost as much to run as trained ones."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=248_320,
        tie_word_embeddings=True,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        max_position_embeddings=262_144,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):  # the converter takes only known ones
        shutil.copy(PEER_MODEL / name, folder)
