"""The settings of one model's engine, shared by `LLM` and `headway serve`."""

import os
from dataclasses import dataclass, fields

from pydantic import ByteSize, TypeAdapter, ValidationError

from headway.exceptions import InvalidRequest
from headway.scheduling.tokens.limits import BackendCapacity, SchedulerPolicy
from headway.validation.values import BOOLEAN, number, refusal, whole_number

_RANGES = {
    "max_model_len": (whole_number, 2, 2**30),
    "max_num_seqs": (whole_number, 1, 4096),
    "threads": (whole_number, 1, 1024),
    "max_slowdown": (number, 1, 1000),
    "starvation_seconds": (number, 0, 10**9),
    "starvation_share": (number, 0, 0.5),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    max_model_len: int | None = None
    """The most tokens in a prompt and its reply. By default the model's own limit, or what the
    KV cache holds if that is less."""
    max_num_seqs: int = 64
    """How many sequences run at once."""
    kv_cache_memory: int | str | None = None
    """Bytes, or a size such as "2GiB". By default it follows the device's free memory."""
    kv_cache_dtype: str = "auto"
    """"int8" rounds keys and values to 8 bits, on a CPU, so that twice as many tokens fit."""
    max_slowdown: float = SchedulerPolicy.max_slowdown
    starvation_seconds: float = SchedulerPolicy.starvation_seconds
    starvation_share: float = SchedulerPolicy.starvation_share
    quantize: str | None = None
    """"int8" rounds the weights to 8 bits as they load, on a CPU."""
    speculation: str = "auto"
    """Whether a step verifies guesses at several next tokens. "auto" does wherever that cannot
    change a reply, which is on a CPU. "on" does on a GPU too, and "off" never."""
    draft_model: str | os.PathLike[str] | None = None
    """A small model with the same tokenizer, which guesses where cheaper sources cannot."""
    device: str = "auto"
    """"cpu", "cuda" or "cuda:N". "auto" takes a GPU if one can run the model."""
    threads: int | None = None
    """How many threads run a model on a CPU. By default, as many as prove fastest."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with a model that is not built in."""

    def __post_init__(self) -> None:
        for name, (check, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in ("max_model_len", "threads"):
                object.__setattr__(self, name, check(name, value, low, high))
        if self.quantize not in (None, "int8"):
            raise InvalidRequest(
                f"quantize must be int8; got {self.quantize!r:.60}. For fewer bits, use GGUF",
                "quantize",
            )
        if self.kv_cache_dtype not in ("auto", "int8"):
            raise refusal("kv_cache_dtype", 'be "auto" or "int8"', self.kv_cache_dtype)
        for name in self.int8_options():
            if "cuda" in str(self.device):  # a split model lists several
                raise InvalidRequest(
                    f"{name} needs the CPU, and the device is {self.device}; leave one of them out",
                    name,
                )
        self._check_speculation()
        BOOLEAN.check("trust_remote_code", self.trust_remote_code)  # or "false" would mean yes
        self.kv_cache_bytes()

    def int8_options(self) -> list[str]:
        """The names of those that ask for int8, which only a built-in model on a CPU has."""
        return [name for name in ("quantize", "kv_cache_dtype") if getattr(self, name) == "int8"]

    def _check_speculation(self) -> None:
        if self.speculation not in ("auto", "on", "off"):
            raise refusal("speculation", 'be "auto", "on" or "off"', self.speculation)
        if self.draft_model is None:
            return
        if not (isinstance(self.draft_model, str | os.PathLike) and os.fspath(self.draft_model)):
            raise refusal("draft_model", "be a model's name or path", self.draft_model)
        if self.speculation == "off":
            raise InvalidRequest(
                "draft_model needs speculation, which is off; leave one of them out", "draft_model"
            )

    def speculates(self, capacity: BackendCapacity) -> bool:
        """Raises `InvalidRequest` if the options ask for drafts that the backend will not get."""
        if self.speculation != "on":
            is_exact = capacity.max_step_samples > 0 and capacity.is_batch_invariant
            return self.speculation == "auto" and is_exact
        if not capacity.max_step_samples:
            raise InvalidRequest(
                "speculation needs a built-in model, and this one runs through transformers; "
                "leave it out",
                "speculation",
            )
        return True

    def kv_cache_bytes(self) -> int | None:
        if self.kv_cache_memory is None:
            return None
        try:
            return int(TypeAdapter(ByteSize).validate_python(self.kv_cache_memory))
        except ValidationError:
            rule = 'be a number of bytes or a size such as "2GiB"'
            raise refusal("kv_cache_memory", rule, self.kv_cache_memory) from None

    def policy(self) -> SchedulerPolicy:
        return SchedulerPolicy(*(getattr(self, each.name) for each in fields(SchedulerPolicy)))
