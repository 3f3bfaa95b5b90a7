"""Every way in which a server is started, and which of them each load compares."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.locations import LLAMA_CPP, MODEL, VLLM
from benchmarks.machine import has_bf16
from benchmarks.models import DENSE, draft_file, file_of
from benchmarks.plan import Load, Model, Server
from headway.device.machine import usable_cores

NO_DRAFTS = "--speculation=off"
"""For random prompts, whose replies repeat themselves and so would flatter drafts."""

PEER_SETTINGS = ("-fa on", "-fa off", "-fa on --no-repack", "-fa off --no-repack")
"""None of these is llama.cpp's best for every figure."""
PEER_CHAT_SETTINGS = (
    "-fa off",
    "-fa off --spec-type ngram-simple",
    "-fa on --spec-type ngram-simple",
    "-fa on --spec-type ngram-simple --no-repack",
    "-fa on --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
)


@dataclass(frozen=True)
class Launch:
    server: Server
    settings: str
    """What sets this launch apart from the server's others, in a few words."""
    command: tuple[str, ...]
    """All but `--port N`."""
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)


def launches(model: Model, load: Load) -> list[Launch]:
    """The first is Headway without drafts, which its other settings are measured against."""
    file = file_of(model)
    source = DENSE if model is Model.BF16 else str(file)
    found = [headway(source, *flags.split()) for flags in _headway_settings(model, load)]
    found += [llama_cpp(file, *settings) for settings in _llama_cpp_settings(model, load)]
    if model is Model.BF16 and not load.is_real_text:
        # An urgent request waits for the step in progress, so vLLM does best with short steps.
        short_steps = "--scheduling-policy priority --max-num-batched-tokens 64"
        found.append(_vllm(short_steps if load is Load.URGENT else ""))
    return found


def _headway_settings(model: Model, load: Load) -> list[str]:
    settings = [NO_DRAFTS]
    if load.is_real_text:
        settings.append("")
    if load in (Load.CHATS, Load.SIXTEEN_CHATS) and model is Model.DENSE:
        settings.append(f"--draft-model={MODEL}")
    if load is Load.LONG and model is Model.DENSE:
        settings.append(f"{NO_DRAFTS} --kv-cache-dtype=int8")
    return settings


def _llama_cpp_settings(model: Model, load: Load) -> list[tuple[str, str]]:
    """Each is its slots and context, which the slots divide, and then what is being tried."""
    tried = PEER_SETTINGS[:2] if model is Model.BF16 else PEER_SETTINGS  # BF16 is never repacked
    match load:
        case Load.LONE:
            return [("-np 1 --ctx-size 1024", each) for each in tried]
        case Load.LONG:
            # A round takes it minutes here, and repacking slows its prefill of the dense file.
            tried = PEER_SETTINGS[2:] if model is Model.DENSE else tried
            return [("-np 1 --ctx-size 8192", each) for each in tried]
        case Load.SIXTEEN:
            return [("-np 16 --ctx-size 4096", each) for each in tried]
        case Load.URGENT if model is Model.DENSE:
            # It has no priorities. The next best are a slot for everyone, and short steps.
            return [("--ctx-size 25600", "-np 50 -b 64 -ub 64")]
        case Load.CHATS:
            draft_model = ["-fa on --spec-type draft-simple"] if model is Model.DENSE else []
            return [("-np 1 --ctx-size 1024", each) for each in (*PEER_CHAT_SETTINGS, *draft_model)]
        case _:
            return []


def headway(model: str, *flags: str) -> Launch:
    """On the CPU, like the peers, unless the flags name a device."""
    command = sys.executable, "-m", "headway", "serve", "--device=cpu", model, *flags
    return Launch(Server.HEADWAY, " ".join(flags) or "defaults", command)


def llama_cpp(file: Path, slots: str, settings: str, *arguments: str) -> Launch:
    command = (
        str(LLAMA_CPP / "build" / "bin" / "llama-server"),
        *("--model", str(file)),
        *("--host", "127.0.0.1", "--offline"),
        *("--threads", str(usable_cores())),
        *("--cache-ram", "0"),  # saving prompts that never recur would only cost it time
        *(("--model-draft", str(draft_file())) if "draft-simple" in settings else ()),
        *slots.split(),
        *settings.split(),
        *arguments,
    )
    return Launch(Server.LLAMA_CPP, settings, command)


def _vllm(flags: str) -> Launch:
    # Without BF16 instructions, 16-bit arithmetic would have to be emulated.
    dtype = "bfloat16" if has_bf16() else "float32"
    venv = VLLM / "venv"
    command = (
        *(str(venv / "bin" / "vllm"), "serve", DENSE),
        *("--host", "127.0.0.1"),
        *("--dtype", dtype),
        *("--max-model-len", "8192"),
        *flags.split(),
    )
    environment = {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": str(venv / "lib" / "libiomp5.so"),  # the OpenMP that it is tuned for
        # Left to itself it keeps a core back from the model, which on two cores is half.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_KVCACHE_SPACE": "4" if has_bf16() else "8",  # GiB: enough for the bulk job
        "VLLM_CACHE_ROOT": str(VLLM / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    return Launch(Server.VLLM, f"{dtype} {flags}".strip(), command, environment)
