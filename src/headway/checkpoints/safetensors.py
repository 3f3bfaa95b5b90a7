"""Finds and checks the tensors in a checkpoint's safetensors files."""

import json
from collections.abc import Callable, Container, Mapping
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from headway.checkpoints.quantised import DTYPES, floats
from headway.checkpoints.source import Source, damaged, read_object
from headway.checkpoints.weights import StoredTensor
from headway.exceptions import CheckpointError
from headway.models.blocks.basic import Shapes
from headway.models.family import Family, HFConfig
from headway.models.parsing import ConfigModel, parse, unsupported
from headway.models.spec import ModelSpec

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_COMPARED_ROWS = 256


class _ShardIndex(ConfigModel):
    weight_map: dict[str, str]


class SafetensorsFiles:
    """`TensorFiles` that download only the shards that hold a wanted tensor."""

    interleaves_rope = False

    def __init__(self, source: Source, family: Family, config: HFConfig) -> None:
        self.norm_offset = family.safetensors_norm_offset
        self._source, self._family, self._config = source, family, config
        self.modules = {module: names.safetensors for module, names in family.tensors.items()}

    def embedding_and_head(self, embedding: str, head: str, stage: ModelSpec) -> tuple[str, str]:
        """Follows transformers where config.json ties the two.

        Either table serves as both if it is stored alone. Two that differ are not tied, because a
        fine-tune often trains the head and leaves the config as it was.
        """
        if not self._config.tie_word_embeddings:
            return embedding, head
        stored = self._list((embedding, head))
        if head in stored and embedding not in stored:
            return head, head
        if head in stored and stage.head:
            shape = stage.vocab_size, stage.hidden_size
            tables = (require_tensor(stored, name, shape) for name in (embedding, head))
            if not _are_equal(*tables):
                return embedding, head
        return embedding, embedding

    def check(self, wanted: Shapes, known: Shapes) -> Mapping[str, StoredTensor]:
        stored = self._list(None if self._family.is_encoder else wanted)
        found = {name: require_tensor(stored, name, shape) for name, shape in wanted.items()}
        if self._family.is_encoder:
            layers = self._config.num_hidden_layers
            if any(name.startswith(self.modules["layer"].format(layers) + ".") for name in stored):
                raise mismatch(f"the weights hold more than {layers} layers")
            return found
        _refuse_mixed_types(found)
        # A tied head may be stored as a copy, and an embedder has no use for its head.
        unused = f"{self.modules['head']}.weight", *self._family.unused_tensors
        for name in sorted(stored.keys() - known.keys()):
            if not any(fnmatchcase(name, pattern) for pattern in unused):
                raise mismatch(f"the weights hold {name}, which the model has no place for")
        return found

    def _list(self, wanted: Container[str] | None) -> dict[str, StoredTensor]:
        canonical = self._family.canonical_name
        stored = list_tensors(self._source, lambda x: wanted is None or canonical(x) in wanted)
        if any(canonical(name) != name for name in stored):
            # Embedders are saved under other names, and only this file tells an embedder from a
            # language model. `find` raises if the hub's cache cannot tell whether it exists.
            self._source.find("modules.json")
        return {canonical(name): tensor for name, tensor in stored.items()}


def list_tensors(
    source: Source, is_wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, StoredTensor]:
    """Tensors by name, from the files' headers. A shard with no wanted tensor is not fetched."""
    # transformers would apply the adapter.
    if find_spec("peft") and source.find_if_known("adapter_config.json"):
        raise unsupported("adapter_config.json", "merge the adapter into the model, or remove it")
    if single := source.find_if_known(_SINGLE_FILE):
        return read_header(single)
    index = source.find_if_known(_SHARD_INDEX)
    if index is None:
        raise source.missing(f"{_SINGLE_FILE} (pickled .bin and .pt weights are never loaded)")

    tensors: dict[str, StoredTensor] = {}
    weight_map = parse(_ShardIndex, read_object(index), _SHARD_INDEX).weight_map
    for shard in sorted({shard for name, shard in weight_map.items() if is_wanted(name)}):
        if Path(shard).name != shard or not shard.isprintable():
            raise damaged(index, f"{shard!r} is not the name of a file beside it")
        tensors |= read_header(source.require(shard))
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        # The library checks the header against the file, but does not give out the offsets.
        try:
            with safe_open(path, framework="numpy") as checked:
                names = checked.keys()
        except SafetensorError as error:
            raise damaged(path, f"truncated, or not safetensors: {error}") from error
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    tensors = {}
    for name in names:
        (start, end), dtype, shape = (header[name][k] for k in ("data_offsets", "dtype", "shape"))
        tensors[name] = StoredTensor(path, data_start + start, end - start, dtype, tuple(shape))
    return tensors


def require_tensor(
    stored: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]
) -> StoredTensor:
    tensor = stored.get(name)
    if tensor is None:
        raise mismatch(f"the weights lack {name}")
    if tensor.dtype not in DTYPES:
        raise unsupported(
            f"the type {tensor.dtype} of {name}", "choose a checkpoint in BF16, F16 or F32"
        )
    if tensor.shape != shape:
        raise mismatch(f"{name} has the shape {tensor.shape}, not {shape}")
    return tensor


def mismatch(cause: str) -> CheckpointError:
    return CheckpointError(f"{cause}; check that config.json and the weights belong together")


def _refuse_mixed_types(tensors: Mapping[str, StoredTensor]) -> None:
    first = ""
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2 and tensor.dtype != (first := first or tensor.dtype):
            raise unsupported(
                f"a mix of {first} and {tensor.dtype} matrices ({name})",
                "save the model in one type",
            )


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two matrices of one shape hold the same values. Reads a few rows at a time."""
    for start in range(0, first.shape[0], _COMPARED_ROWS):
        rows = range(start, min(start + _COMPARED_ROWS, first.shape[0]))
        if first.dtype == second.dtype:  # NumPy compares bytes far faster than bfloat16
            are_equal = np.array_equal(first.read_bytes(rows), second.read_bytes(rows))
        else:
            are_equal = np.array_equal(floats(first.read(rows)), floats(second.read(rows)))
        if not are_equal:
            return False
    return True
