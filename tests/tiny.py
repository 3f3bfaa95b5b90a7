"""Small random checkpoints of every family, which transformers also loads."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TokenizerKind = Literal["bytelevel", "sentencepiece"]

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
END_OF_TEXT, START_OF_TURN, END_OF_TURN, BOS = range(4)
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
NUM_TOKENS = 400
"""The tokenizer's size. The model's vocabulary is padded past it, as real ones are."""

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

SIZES = {
    "vocab_size": NUM_TOKENS + 16,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": END_OF_TEXT,
}
"""The config fields of every tiny model, unless its family or a test gives others."""

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": 24},
    "smollm3": {
        "architectures": ["SmolLM3ForCausalLM"],
        "no_rope_layer_interval": 2,
        "tie_word_embeddings": True,
    },
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 2,
    },
    "qwen3": {"architectures": ["Qwen3ForCausalLM"]},
    "gemma3_text": {
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 12,
        "rope_local_base_freq": 1000.0,
        "tie_word_embeddings": True,
    },
    "granite": {
        "architectures": ["GraniteForCausalLM"],
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.25,
    },
}

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}

_CORPUS = """The tide comes in twice a day, and the boats in the harbour rise with it.
Urgent requests never wait behind bulk work: the user asks, the system listens and the assistant
answers. Hello world, what is the capital of France? Once upon a time there was a quick brown fox
that jumped over the lazy dog. One, two, three, four, five. Café, naïve, 日本語, 日本語."""


def write_checkpoint(
    folder: Path,
    family: str = "llama",
    *,
    dtype: str = "bfloat16",
    shards: int = 1,
    seed: int = 0,
    tokenizer: TokenizerKind = "bytelevel",
    **config_overrides: Any,
) -> Path:
    """Only the "sentencepiece" tokenizer adds BOS, and only its template writes one."""
    config = {"model_type": family, **SIZES, "dtype": dtype, **FAMILIES[family], **config_overrides}
    tensors = _random_tensors(config, np.random.default_rng(seed))
    stored = {name: array.astype(DTYPES[dtype]) for name, array in tensors}
    return write_folder(folder, config, stored, shards, tokenizer)


def write_folder(
    folder: Path,
    config: dict[str, Any],
    tensors: dict[str, np.ndarray],
    shards: int = 1,
    tokenizer: TokenizerKind = "bytelevel",
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": [END_OF_TURN, END_OF_TEXT]})
    (folder / "tokenizer.json").write_text(tokenizer_json(tokenizer), encoding="utf-8")
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": SPECIAL_TOKENS[BOS],
            "eos_token": SPECIAL_TOKENS[END_OF_TURN],
            "chat_template": CHATML if tokenizer == "bytelevel" else "{{ bos_token }}" + CHATML,
        },
    )
    _write_shards(folder, tensors, shards)
    return folder


def add_tokens(folder: Path, names: list[str], *, special: bool = True) -> Path:
    """They take the ids from `NUM_TOKENS` on, which are padding otherwise."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(names)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def update_json(path: Path, **changes: Any) -> None:
    write_json(path, json.loads(path.read_bytes()) | changes)


def _random_tensors(
    config: dict[str, Any], rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    family = config["model_type"]
    gemma = family == "gemma3_text"
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config["head_dim"] or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim

    def matrix(rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) * (gain / columns**0.5)

    def norm(size: int) -> np.ndarray:
        return rng.uniform(0.6, 1.4, size) - gemma

    # Gains above 1 spread the logits and the attention scores, so that a wrong mask shows.
    yield "model.embed_tokens.weight", matrix(config["vocab_size"], hidden, 1.5 if gemma else 2.5)
    yield "model.norm.weight", norm(hidden)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", matrix(config["vocab_size"], hidden, 2.5)

    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * gemma
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name in norms:
            yield f"{layer}.{name}_layernorm.weight", norm(hidden)
        for name, rows, gain in [("q", queries, 1.3), ("k", keys, 1.3), ("v", keys, 1.0)]:
            yield f"{layer}.self_attn.{name}_proj.weight", matrix(rows, hidden, gain)
            if family == "qwen2":
                yield f"{layer}.self_attn.{name}_proj.bias", rng.normal(0, 0.5, rows)
        if family in ("qwen3", "gemma3_text"):
            yield f"{layer}.self_attn.q_norm.weight", norm(head_dim) + 0.2
            yield f"{layer}.self_attn.k_norm.weight", norm(head_dim) + 0.2
        yield f"{layer}.self_attn.o_proj.weight", matrix(hidden, queries)
        yield f"{layer}.mlp.gate_proj.weight", matrix(inner, hidden)
        yield f"{layer}.mlp.up_proj.weight", matrix(inner, hidden)
        yield f"{layer}.mlp.down_proj.weight", matrix(hidden, inner)


def _write_shards(folder: Path, tensors: dict[str, np.ndarray], shards: int) -> None:
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    # Dealt out in turn, so that the tensors of one layer lie in different files.
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        shard = {name: array for name, array in tensors.items() if weight_map[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


@cache
def tokenizer_json(kind: TokenizerKind) -> str:
    return (_byte_level() if kind == "bytelevel" else _sentencepiece()).to_str()


def _byte_level() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    _train(tokenizer, SPECIAL_TOKENS, pre_tokenizers.ByteLevel.alphabet())
    return tokenizer


def _sentencepiece() -> Tokenizer:
    """Llama 2's kind: a space before the text, a token for each byte, and BOS."""
    trained = Tokenizer(models.BPE(byte_fallback=True))
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    _train(trained, SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)], [])

    # The trainer can reserve the byte tokens only as special ones, which they are not.
    tokenizer = Tokenizer(trained.model)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = trained.pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def _train(tokenizer: Tokenizer, reserved: list[str], alphabet: list[str]) -> None:
    trainer = trainers.BpeTrainer(
        vocab_size=NUM_TOKENS,
        special_tokens=reserved,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == NUM_TOKENS
