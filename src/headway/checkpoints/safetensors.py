"""Finds and checks the tensors in a checkpoint's safetensors files."""

import json
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from headway.checkpoints import mxfp4
from headway.checkpoints.layout import Layout, fits
from headway.checkpoints.quantised import DTYPES, floats
from headway.checkpoints.source import Source, damaged, read_object
from headway.checkpoints.tensors import StoredTensor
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

    def __init__(self, source: Source, family: Family, config: HFConfig) -> None:
        self.norm_offset = family.safetensors_norm_offset
        self._source, self._family, self._config = source, family, config

    def layout(self) -> Layout:
        places = {key: names.safetensors for key, names in self._family.tensors.items()}
        return Layout(places, self._names)

    def embedding_and_head(self, embedding: str, head: str, stage: ModelSpec) -> tuple[str, str]:
        """Follows transformers where config.json ties the two.

        Either table serves as both if it is stored alone. Two that differ are not tied, because a
        fine-tune often trains the head and leaves the config as it was. A stage that needs neither
        downloads neither.
        """
        if not (self._config.tie_word_embeddings and (stage.embedding or stage.head)):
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
        stored, layers = self._list(wanted), self._config.num_hidden_layers
        found = {name: require_tensor(stored, name, shape) for name, shape in wanted.items()}
        if self._family.is_encoder:
            past_the_last = self.layout().layer_prefix(layers)
            if any(name.startswith(past_the_last) for name in self._names):
                raise mismatch(f"the weights hold more than {layers} layers")
            return found
        constants = self._check_constants(wanted)
        # A tied head may be stored as a copy, and an embedder has no use for its head.
        head = f"{self._family.tensors['head'].safetensors}.weight"
        for name in sorted((self._names | stored.keys()) - known.keys() - {head, *constants}):
            if mxfp4.owner(name) not in known and not self._family.is_unused(name, layers):
                raise mismatch(f"the weights hold {name}, which the model has no place for")
        return found

    def mismatch(self, cause: str) -> CheckpointError:
        return mismatch(cause)

    def _check_constants(self, wanted: Shapes) -> Iterable[str]:
        """Checks the constants of the modules that are wanted, and returns the names of all."""
        constants = self._config.constants()
        for name, values in constants.items():
            module = name.rpartition(".")[0] + "."
            is_wanted = name in self._names and any(each.startswith(module) for each in wanted)
            if is_wanted and not _holds(self._list((name,)).get(name), values):
                raise mismatch(f"{name} does not hold the values that config.json gives it")
        return constants

    @cached_property
    def _shards(self) -> "_Shards":
        return _Shards(self._source)

    @cached_property
    def _names(self) -> set[str]:
        """The canonical names of the tensors in every shard."""
        stored = self._shards.files.keys()
        names = set(map(self._family.canonical_name, stored))
        if any("language_model." not in name for name in stored - names):
            # Embedders are saved without a prefix, and only this file tells an embedder from a
            # language model. `find` raises if the hub's cache cannot tell whether it exists.
            self._source.find("modules.json")
        return names

    def _list(self, wanted: Container[str]) -> dict[str, StoredTensor]:
        canonical = self._family.canonical_name
        stored = self._shards.list(lambda name: mxfp4.owner(canonical(name)) in wanted)
        tensors = {canonical(name): tensor for name, tensor in stored.items()}
        return mxfp4.join(tensors) if self._family.quant_method == "mxfp4" else tensors


class _Shards:
    """A checkpoint's one file, or its several. Each is fetched when a tensor in it is wanted."""

    def __init__(self, source: Source) -> None:
        # transformers would apply the adapter.
        if find_spec("peft") and source.find_if_known("adapter_config.json"):
            raise unsupported(
                "adapter_config.json", "merge the adapter into the model, or remove it"
            )
        self._source = source
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self.files: dict[str, str]
        """The file that holds each tensor."""
        if single := source.find_if_known(_SINGLE_FILE):
            self._headers[_SINGLE_FILE] = read_header(single)
            self.files = dict.fromkeys(self._headers[_SINGLE_FILE], _SINGLE_FILE)
        elif index := source.find_if_known(_SHARD_INDEX):
            self.files = parse(_ShardIndex, read_object(index), _SHARD_INDEX).weight_map
            for file in set(self.files.values()):
                if Path(file).name != file or not file.isprintable():
                    raise damaged(index, f"{file!r} is not the name of a file beside it")
        else:
            raise source.missing(f"{_SINGLE_FILE} (pickled .bin and .pt weights are never loaded)")

    def list(self, is_wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
        """All the tensors of the files that hold a wanted one."""
        tensors: dict[str, StoredTensor] = {}
        for file in sorted({file for name, file in self.files.items() if is_wanted(name)}):
            if file not in self._headers:
                self._headers[file] = read_header(self._source.require(file))
            tensors |= self._headers[file]
        return tensors


def list_tensors(source: Source) -> dict[str, StoredTensor]:
    """Every tensor by name, from the files' headers."""
    return _Shards(source).list(lambda name: True)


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
    if tensor.dtype not in DTYPES and not isinstance(tensor, mxfp4.Mxfp4Tensor):
        raise unsupported(
            f"the type {tensor.dtype} of {name}", "choose a checkpoint in BF16, F16 or F32"
        )
    if not fits(tensor.shape, shape):
        raise mismatch(f"{name} has the shape {tensor.shape}, not {shape}")
    return tensor


def mismatch(cause: str) -> CheckpointError:
    return CheckpointError(f"{cause}; check that config.json and the weights belong together")


def _holds(tensor: StoredTensor | None, values: Sequence[int]) -> bool:
    if tensor is None or (tensor.dtype, tensor.shape) != ("I64", (len(values),)):
        return False
    return np.array_equal(tensor.read_bytes().view(np.int64)[0], values)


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
