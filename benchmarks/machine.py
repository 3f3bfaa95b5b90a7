"""What this machine is, and the most tokens a second that it could give any server."""

import platform
import re
import subprocess
from pathlib import Path

from pydantic import BaseModel

from benchmarks.locations import SCRATCH
from headway.bench import Workload
from headway.bench.workloads import LONG_PROMPT
from headway.device.machine import usable_cores
from headway.exceptions import HeadwayError

# The benchmark model's shape.
LAYERS, WIDTH, KV_WIDTH, MLP_WIDTH, VOCABULARY = 30, 576, 192, 1536, 49_152
LAYER_WEIGHTS = LAYERS * WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * MLP_WIDTH)

BYTES_PER_DECODED_TOKEN = 2 * (LAYER_WEIGHTS + VOCABULARY * WIDTH)
"""A lone stream reads every 16-bit weight once for each token."""
FLOPS_PER_PROMPT_TOKEN = 2 * (LAYER_WEIGHTS + LAYERS * 2 * WIDTH * LONG_PROMPT.prompt_tokens // 2)
"""The layers, and attention's two products over the half of the prompt that an average token sees.

Only the last token needs the output head.
"""

_VECTOR_EXTENSIONS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


class Limits(BaseModel):
    read_bytes_per_second: float
    flops: float

    def tokens_per_second(self, workload: Workload) -> float | None:
        """None for a workload that no single resource bounds."""
        return {
            Workload.ONE_STREAM: self.read_bytes_per_second / BYTES_PER_DECODED_TOKEN,
            Workload.PREFILL: self.flops / FLOPS_PER_PROMPT_TOKEN,
        }.get(workload)


class Machine(BaseModel):
    cpu: str
    cores: int
    vector_extensions: list[str]
    limits: Limits


def measure_machine() -> Machine:
    return Machine(
        cpu=_cpuinfo("model name") or platform.machine(),
        cores=usable_cores(),
        vector_extensions=_vector_extensions(),
        limits=_measure_limits(),
    )


def has_bf16() -> bool:
    return any(name.endswith("bf16") for name in _vector_extensions())


def _vector_extensions() -> list[str]:
    present = _cpuinfo("flags|Features").split()
    return [name for name in _VECTOR_EXTENSIONS if name in present]


def _cpuinfo(field: str) -> str:
    found = re.search(rf"^(?:{field})\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def _measure_limits() -> Limits:
    source, program = Path(__file__).with_name("limits.c"), SCRATCH / "limits"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    try:
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise HeadwayError(f"{source.name} needs a C compiler, cc, that has OpenMP") from None
    printed = subprocess.check_output([program], env={"OMP_PROC_BIND": "true"})
    return Limits.model_validate_json(printed)
