"""Small random checkpoints that only transformers can run, one for each way to run a model."""

from pathlib import Path
from typing import Any

from tests.tiny import BOS, END_OF_TEXT, END_OF_TURN, NUM_TOKENS, write_checkpoint

_COMMON = {
    "vocab_size": NUM_TOKENS + 16,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,  # spreads the logits, so that a wrong mask shows
    "bos_token_id": BOS,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": END_OF_TEXT,
}
_ATTENTION = {"num_attention_heads": 2, "max_position_embeddings": 256}
_LLAMA = {**_ATTENTION, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 48}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt2": _ATTENTION,
    "mixtral": {**_LLAMA, "num_local_experts": 4, "sliding_window": 12},
    "qwen3_next": {
        **_LLAMA,
        "mlp_only_layers": [0, 1],
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "gemma2": {**_LLAMA, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
    "mamba": {"state_size": 4},
    "minimax": {**_LLAMA, "num_local_experts": 2, "block_size": 16},
    "openai-gpt": _ATTENTION,
}


def write_transformers_checkpoint(folder: Path, model_type: str, **overrides: Any) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON | ARCHITECTURES[model_type] | overrides)
    AutoModelForCausalLM.from_config(config).save_pretrained(write_checkpoint(folder))
    return folder
