"""Small random encoders of every family, which sentence-transformers also loads."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.tiny import (
    DTYPES,
    END_OF_TEXT,
    SPECIAL_TOKENS,
    update_json,
    write_checkpoint,
    write_json,
)

FAMILIES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
DIMENSIONS = 64
MAX_LEN = 48
"""An embedder's limit, in tokens. A reranker's is all the positions."""
POSITIONS = 96

WORDS = (
    *("the", "tide", "comes", "in", "twice", "a", "day", "and", "boats", "harbour", "rise", "with"),
    *("it", "urgent", "requests", "never", "wait", "behind", "bulk", "work", "what", "is", "query"),
)
"""Each is one token. Other words are spelled out."""
_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.,:?!"
_SPECIAL = {
    "bert": ["[PAD]", "[CLS]", "[SEP]", "[UNK]"],
    "roberta": ["<s>", "<pad>", "</s>", "<unk>"],
}


def write_encoder(
    folder: Path,
    kind: str = "embedder",
    family: str = "bert",
    *,
    dtype: str = "float32",
    seed: int = 0,
    **config_overrides: Any,
) -> Path:
    """An embedder takes the mean of its rows, and normalises it. The tokenizer keeps case."""
    bert = family == "bert"
    tokenizer = _tokenizer(bert)
    head = "Model" if kind == "embedder" else "ForSequenceClassification"
    config = {
        "model_type": family,
        "architectures": [FAMILIES[family] + head],
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": DIMENSIONS,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS if bert else POSITIONS + 2,
        "type_vocab_size": 2 if bert else 1,
        "pad_token_id": 0 if bert else 1,
        "layer_norm_eps": 1e-5,
        "id2label": {"0": "LABEL_0"},
        **config_overrides,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": "[PAD]" if bert else "<pad>",
            "model_max_length": POSITIONS,
            "model_input_names": ["input_ids", "attention_mask", *["token_type_ids"] * bert],
        },
    )
    tensors = _random_tensors(config, kind, np.random.default_rng(seed))
    save_file(
        {n: array.astype(DTYPES[dtype]) for n, array in tensors}, folder / "model.safetensors"
    )
    if kind == "embedder":
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_LEN})
        write_modules(folder, ("Pooling", {"pooling_mode_mean_tokens": True}), ("Normalize", {}))
    return folder


def write_causal_embedder(folder: Path, family: str = "qwen3", **settings: Any) -> Path:
    """Laid out as Qwen3-Embedding is: bare names, no head, an end token, and a query's prompt."""
    write_checkpoint(folder, family, **{"max_position_embeddings": 4096, **settings})

    def bare(named):
        return {n.removeprefix("model."): x for n, x in named.items() if n.startswith("model.")}

    for path in folder.glob("*.safetensors"):
        save_file({n: x.copy() for n, x in bare(load_file(path)).items()}, path, {"format": "pt"})
    for path in folder.glob("*.index.json"):
        update_json(path, weight_map=bare(json.loads(path.read_bytes())["weight_map"]))

    end = SPECIAL_TOKENS[END_OF_TEXT]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    template = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, END_OF_TEXT)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", pad_token=end, model_max_length=131072)
    prompts = {"query": "Instruct: find the tide\nQuery:", "document": ""}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts})
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_modules(folder, ("Pooling", pooling), ("Normalize", {}))
    return folder


def write_modules(folder: Path, *modules: tuple[str, dict[str, Any]]) -> None:
    """Replaces what follows the transformer. Each module is a class's name and its config."""
    listed = [("Transformer", "")]
    for index, (name, config) in enumerate(modules, 1):
        path = folder / f"{index}_{name}"
        path.mkdir(exist_ok=True)
        listed.append((name, path.name))
        if name == "Pooling":
            config = {"word_embedding_dimension": DIMENSIONS, **config}
        write_json(path / "config.json", config)
        if name == "Dense":
            shape = config["out_features"], config["in_features"]
            tensors = dict(_linear(np.random.default_rng(index), "linear", *shape))
            if not config.get("bias", True):
                del tensors["linear.bias"]
            save_file(tensors, path / "model.safetensors")
    write_json(
        folder / "modules.json",
        [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
            for i, (name, path) in enumerate(listed)
        ],
    )


def sentences(*lengths: int, seed: int = 0) -> list[str]:
    """Texts with these numbers of tokens, special ones aside."""
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths]


Tensors = Iterator[tuple[str, np.ndarray]]


def _linear(rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Tensors:
    yield f"{name}.weight", rng.standard_normal((outputs, inputs), np.float32) / inputs**0.5
    yield f"{name}.bias", rng.standard_normal(outputs, np.float32) / 8


def _norm(rng: np.random.Generator, name: str, size: int) -> Tensors:
    yield f"{name}.LayerNorm.weight", 1 + rng.standard_normal(size, np.float32) / 4
    yield f"{name}.LayerNorm.bias", rng.standard_normal(size, np.float32) / 8


def _random_tensors(config: dict[str, Any], kind: str, rng: np.random.Generator) -> Tensors:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    bert = config["model_type"] == "bert"
    base = "" if kind == "embedder" else "bert." if bert else "roberta."
    for name, rows in [
        ("word", config["vocab_size"]),
        ("position", config["max_position_embeddings"]),
        ("token_type", config["type_vocab_size"]),
    ]:
        table = rng.standard_normal((rows, hidden), np.float32)
        yield f"{base}embeddings.{name}_embeddings.weight", table
    yield from _norm(rng, f"{base}embeddings", hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"{base}encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            yield from _linear(rng, f"{layer}.attention.{name}", hidden, hidden)
        yield from _norm(rng, f"{layer}.attention.output", hidden)
        yield from _linear(rng, f"{layer}.intermediate.dense", inner, hidden)
        yield from _linear(rng, f"{layer}.output.dense", hidden, inner)
        yield from _norm(rng, f"{layer}.output", hidden)
    if kind == "embedder" or bert:
        yield from _linear(rng, f"{base}pooler.dense", hidden, hidden)
    else:
        yield from _linear(rng, "classifier.dense", hidden, hidden)
    if kind == "reranker":
        yield from _linear(rng, "classifier" if bert else "classifier.out_proj", 1, hidden)


@cache
def _tokenizer(bert: bool) -> Tokenizer:
    special = _SPECIAL["bert" if bert else "roberta"]
    pieces = [*special, *WORDS, *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS)]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=special[3]))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if bert:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    else:
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer
