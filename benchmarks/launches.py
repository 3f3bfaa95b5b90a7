"""Every way in which a server is started, and the workloads that each is there for."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.locations import LLAMA_CPP, MODEL, PEER_MODEL, VLLM
from benchmarks.machine import has_bf16
from benchmarks.plan import Server
from headway.bench import Workload
from headway.device.machine import usable_cores

EVERY_WORKLOAD = frozenset(Workload)
URGENT = frozenset({Workload.URGENT_BESIDE_BULK})
THROUGHPUT = EVERY_WORKLOAD - URGENT


@dataclass(frozen=True)
class Launch:
    server: Server
    settings: str
    """What sets this launch apart from the server's others, in a few words."""
    workloads: frozenset[Workload]
    command: list[str]
    """All but `--port N`."""
    environment: Mapping[str, str] = field(default_factory=dict)


def launches(server: Server) -> list[Launch]:
    """The likeliest to win come first, so that the rest can be dropped after one run."""
    match server:
        case Server.HEADWAY:
            return [headway(MODEL)]
        case Server.LLAMA_CPP:
            native, other = ("bf16", "f16") if has_bf16() else ("f16", "bf16")
            return [
                llama_cpp(THROUGHPUT, native, "-np 16 -fa on"),
                llama_cpp(THROUGHPUT, native, "-np 16 -fa off"),
                llama_cpp(THROUGHPUT, other, "-np 16 -fa on"),
                llama_cpp(THROUGHPUT, other, "-np 16 -fa off"),
                # It has no priorities. The next best are a slot for everyone, and short steps.
                llama_cpp(URGENT, native, "-np 64 -b 64 -ub 64"),
            ]
        case Server.VLLM:
            return [
                _vllm(EVERY_WORKLOAD, "--scheduling-policy priority"),
                # An urgent request waits for the step in progress, so this keeps steps short.
                _vllm(URGENT, "--scheduling-policy priority --max-num-batched-tokens 64"),
            ]


def headway(*arguments: str) -> Launch:
    """On the CPU, like the peers, unless the arguments name a device."""
    command = [sys.executable, "-m", "headway", "serve", "--device=cpu", *arguments]
    return Launch(Server.HEADWAY, "defaults", EVERY_WORKLOAD, command)


def llama_cpp(workloads: frozenset[Workload], weights: str, flags: str) -> Launch:
    # The context is divided among the slots.
    command = llama_server(LLAMA_CPP / f"{weights}.gguf", f"--ctx-size 32768 {flags}")
    return Launch(Server.LLAMA_CPP, f"{weights} {flags}", workloads, command)


def llama_server(file: Path, flags: str) -> list[str]:
    return [
        str(LLAMA_CPP / "build" / "bin" / "llama-server"),
        *("--model", str(file), "--alias", MODEL),
        *("--host", "127.0.0.1", "--offline"),
        *("--threads", str(usable_cores())),
        *("--cache-ram", "0"),  # saving prompts that never recur would only cost it time
        *flags.split(),
    ]


def _vllm(workloads: frozenset[Workload], flags: str) -> Launch:
    # Without BF16 instructions, 16-bit arithmetic would have to be emulated.
    dtype = "bfloat16" if has_bf16() else "float32"
    venv = VLLM / "venv"
    command = [
        *(str(venv / "bin" / "vllm"), "serve", str(PEER_MODEL), "--served-model-name", MODEL),
        *("--host", "127.0.0.1"),
        *("--dtype", dtype),
        *("--max-model-len", "2048"),
        *flags.split(),
    ]
    environment = {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": str(venv / "lib" / "libiomp5.so"),  # the OpenMP that it is tuned for
        # Left to itself it keeps a core back from the model, which on two cores is half.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB: three times what the bulk job needs in float32
        "VLLM_CACHE_ROOT": str(VLLM / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    return Launch(Server.VLLM, f"{dtype} {flags}", workloads, command, environment)
