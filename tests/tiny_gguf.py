"""The checkpoints of `tests.tiny` as GGUF files, changed as llama.cpp's converter would."""

import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from safetensors.numpy import load_file

from headway.checkpoints.gguf.header import read_header
from tests.tiny import BOS, END_OF_TURN
from tests.tiny_blocks import random_blocks

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
INTERLEAVED = ("llama", "smollm3", "granite")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
"""Rows of whole blocks, in every type."""


@dataclass
class Contents:
    metadata: dict
    """A key that starts with a dot follows the architecture's name. None leaves a key out."""
    tensors: dict
    """Float32 arrays, or pairs of a type and bytes."""

    def changed(self, metadata=(), tensors=()):
        return Contents(self.metadata | dict(metadata), self.tensors | dict(tensors))

    def stored_as(self, choose):
        """`choose` is a type's name for all matrices, or gives one for a tensor's name."""
        kind = choose if callable(choose) else lambda _: choose
        matrices = {name: array for name, array in self.tensors.items() if array.ndim == 2}
        return self.changed(tensors={n: encode(array, kind(n)) for n, array in matrices.items()})

    def as_floats(self):
        encoded = {name: x for name, x in self.tensors.items() if isinstance(x, tuple)}
        return self.changed(tensors={n: gguf.dequantize(x[1], x[0]) for n, x in encoded.items()})

    def write(self, path: Path, **options) -> Path:
        """Gives the first part, if `split_max_tensors` makes several."""
        architecture = self.metadata["general.architecture"]
        writer = gguf.GGUFWriter(path, architecture, **options)
        for key, value in self.metadata.items():
            if value is not None and key != "general.architecture":
                name = architecture + key if key.startswith(".") else key
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            if tensor is not None:
                kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
                writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def encode(matrix, name):
    """The library cannot quantise to the K and IQ types, so those get random blocks."""
    kind = GGMLQuantizationType[name]
    if not (name.endswith("_K") or name.startswith("IQ")):
        return kind, gguf.quantize(matrix, kind)
    rows = matrix.reshape(-1, matrix.shape[-1])
    blocks = random_blocks(name, np.random.default_rng(rows[0].view("I")), *rows.shape, rows.std())
    return kind, blocks.data.reshape(*matrix.shape[:-1], -1)


def read(path: Path) -> Contents:
    """Of a file that the converter wrote. Keys keep their whole names."""
    header, tensors = read_header(path), {}
    for name, tensor in header.tensors.items():
        data = tensor.read_bytes().reshape(*tensor.shape[:-1], -1)
        tensors[name] = GGMLQuantizationType[tensor.dtype], data
    stated = {key: value for key, value in header.metadata.items() if not key.startswith("GGUF.")}
    return Contents(stated, tensors)


def convert(folder: Path) -> Contents:
    config = json.loads((folder / "config.json").read_bytes())
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    architecture = ARCHITECTURES.get(family, family)
    metadata = {
        "general.architecture": architecture,
        ".context_length": config["max_position_embeddings"],
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": config["intermediate_size"],
        ".block_count": len(layers),
        ".attention.head_count": config["num_attention_heads"],
        ".attention.head_count_kv": config["num_key_value_heads"],
        ".attention.key_length": config["head_dim"],
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".attention.sliding_window": config.get("sliding_window"),
        ".attention.sliding_window_pattern": config.get("sliding_window_pattern"),
        ".rope.freq_base": config["rope_theta"],
        ".rope.freq_base_swa": config.get("rope_local_base_freq"),
        ".attention.scale": config.get("attention_multiplier"),
        ".embedding_scale": config.get("embedding_multiplier"),
        ".residual_scale": config.get("residual_multiplier"),
        ".logit_scale": config.get("logits_scaling"),
        **_vocabulary(folder, config["vocab_size"]),
    }
    if first := config.get("max_window_layers"):
        metadata[".attention.sliding_window_pattern"] = [i >= first for i in layers]
    if interval := config.get("no_rope_layer_interval"):
        metadata[".attention.rope_pattern"] = [(i + 1) % interval != 0 for i in layers]
    if scalar := config.get("query_pre_attn_scalar"):
        metadata[".attention.scale"] = scalar**-0.5

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(layers))
    tensors = {}
    for name, stored in load_file(folder / "model.safetensors").items():
        array = stored.astype(np.float32)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            array += 1
        if architecture in INTERLEAVED and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = array.reshape(-1, 2, config["head_dim"] // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        tensors[names.get_name(name, [".weight", ".bias"])] = array
    return Contents(metadata, tensors)


def _vocabulary(folder, size):
    described = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = described["model"]["vocab"], described["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in described["added_tokens"]}
    types = [TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens]
    if described["model"]["byte_fallback"]:
        types = [
            TokenType.BYTE if t[:3] == "<0x" else k for t, k in zip(tokens, types, strict=True)
        ]
        fields = {"model": "llama", "scores": [-float(i) for i in range(size)]}
        fields["metaspace.prepend_scheme"] = "first"
    else:
        fields = {"model": "gpt2", "pre": "gpt-2", "merges": list(map(" ".join, merges))}
    padding = range(len(tokens), size)
    fields |= {
        "tokens": tokens + [f"[PAD{i}]" for i in padding],
        "token_type": list(map(int, types + [TokenType.UNUSED] * len(padding))),
        "bos_token_id": BOS,
        "eos_token_id": END_OF_TURN,
    }
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    return {"tokenizer.chat_template": template} | {
        f"tokenizer.ggml.{key}": value for key, value in fields.items()
    }
