"""What this machine is, and how fast it can read memory and multiply."""

import datetime
import platform
import re
import subprocess
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from benchmarks.locations import SCRATCH
from headway.device.machine import usable_cores
from headway.exceptions import HeadwayError

_VECTOR_EXTENSIONS = (
    "avx2",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_bf16",
    "asimddp",
    "bf16",
)


class Limits(BaseModel):
    """Each is a rate a second, on all usable cores. A product is one multiplication and its sum."""

    read_bytes: float
    fp32_products: float
    bf16_products: float
    int8_products: float


class Machine(BaseModel):
    cpu: str
    cores: int
    vector_extensions: list[str]
    date: datetime.date

    def __str__(self) -> str:
        return f"{self.cpu}, {self.cores} cores ({', '.join(self.vector_extensions)}), {self.date}"


def describe_machine() -> Machine:
    cpu = _cpuinfo("model name") or platform.machine()
    if family := _cpuinfo("cpu family"):  # a virtual machine often hides the generation's name
        cpu += f", family {family}"
    return Machine(
        cpu=cpu,
        cores=usable_cores(),
        vector_extensions=_vector_extensions(),
        date=datetime.date.today(),
    )


def measure_limits() -> Limits:
    printed = subprocess.check_output([_limits_program()], env={"OMP_PROC_BIND": "true"})
    return Limits.model_validate_json(printed)


def has_bf16() -> bool:
    return any(name.endswith("bf16") for name in _vector_extensions())


def _vector_extensions() -> list[str]:
    present = _cpuinfo("flags|Features").split()
    return [name for name in _VECTOR_EXTENSIONS if name in present]


def _cpuinfo(field: str) -> str:
    found = re.search(rf"^(?:{field})\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


@cache
def _limits_program() -> Path:
    source, program = Path(__file__).with_name("limits.c"), SCRATCH / "limits"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
    try:
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise HeadwayError(f"{source.name} needs a C compiler, cc, that has OpenMP") from None
    return program
