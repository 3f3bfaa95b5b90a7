"""Headway over HTTP beside transformers' `generate`, on one GPU. See docs/reference/hardware.md.

Run as `python -m benchmarks.gpu [OUTPUT.json]`. It downloads nothing: the weights are random.
"""

import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.launches import headway
from benchmarks.locations import REPOSITORY
from benchmarks.process import serving
from headway.bench import Workload, workloads
from headway.bench.client import PROMPT_TOKEN_IDS, BenchClient
from headway.bench.results import ServerResults, Throughput
from headway.bench.workloads import CHAT, LONG_PROMPT

PUBLISHED_REPORT = REPOSITORY / "benchmarks" / "results" / "gpu.json"
REPEATS = 5

LLAMA_3_2_1B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131_072,
    rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
    tie_word_embeddings=True,
)


def main(output: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LLAMA_3_2_1B, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    bandwidth = copy_bandwidth()
    text = random_prompts(1, LONG_PROMPT.prompt_tokens)

    peer = measure_transformers(model)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(model, Path(folder))
        ours, our_logprobs, ready_seconds = measure_headway(Path(folder), text)
    peer_logprobs = prompt_logprobs(model, text)
    exact = prompt_logprobs(model.float(), text)

    rates = {workload: each.tokens_per_second for workload, each in ours.throughput.items()}
    report = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "transformers")},
        "weight_bytes": weight_bytes,
        "copy_bytes_per_second": bandwidth,
        "one_stream_share_of_bandwidth": rates[Workload.ONE_STREAM] * weight_bytes / bandwidth,
        "speedups": {name: rates[name] / peer.throughput[name].tokens_per_second for name in rates},
        "mean_logprob_error": {
            "headway": (our_logprobs - exact).abs().mean().item(),
            "transformers": (peer_logprobs - exact).abs().mean().item(),
        },
        "ready_seconds": ready_seconds,
        "headway": ours.model_dump(mode="json"),
        "transformers": peer.model_dump(mode="json"),
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Wrote {output}")


def measure_headway(folder: Path, text: torch.Tensor) -> tuple[ServerResults, torch.Tensor, float]:
    """The workloads' results, the logprobs of `text`, and the seconds that the start took."""
    launch = headway(str(folder), "--device=cuda", "--served-model-name=random-1b")
    with serving(launch, free_port(), Path(tempfile.gettempdir()) / "headway-gpu.log") as server:
        client = BenchClient(server.url)
        results = workloads.start(client)
        for workload in Workload:
            for _ in range(REPEATS):
                workloads.run_once(client, workload, results)
        body = {"prompt": text[0].tolist(), "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = httpx.post(
            f"{server.url}/v1/completions", json={"model": results.model, **body}, trust_env=False
        )
        logprobs = reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]
        return results, torch.tensor(logprobs[1:]), server.ready_seconds


def measure_transformers(model: Any) -> ServerResults:
    """In this process, with no HTTP, and with all 16 streams in one batch from the start."""

    def generate(streams: int, prompt_tokens: int, output_tokens: int) -> float:
        prompts = random_prompts(streams, prompt_tokens)
        options = {"do_sample": False, "max_new_tokens": output_tokens, "eos_token_id": None}
        mask = torch.ones_like(prompts)
        return seconds(partial(model.generate, prompts, attention_mask=mask, **options))

    def one_stream() -> float:
        first_token = generate(1, CHAT.prompt_tokens, 1)
        total = generate(1, CHAT.prompt_tokens, CHAT.output_tokens)
        return (CHAT.output_tokens - 1) / (total - first_token)

    def sixteen_streams() -> float:
        return 16 * CHAT.output_tokens / generate(16, CHAT.prompt_tokens, CHAT.output_tokens)

    def prefill() -> float:
        return LONG_PROMPT.prompt_tokens / generate(1, LONG_PROMPT.prompt_tokens, 1)

    results = ServerResults(model="random-1b")
    for workload, measure in [
        (Workload.ONE_STREAM, one_stream),
        (Workload.SIXTEEN_STREAMS, sixteen_streams),
        (Workload.PREFILL, prefill),
    ]:
        measure()  # The first run at each shape loads and chooses kernels.
        results.throughput[workload] = Throughput(runs=[measure() for _ in range(REPEATS)])
    return results


def write_checkpoint(model: Any, folder: Path) -> None:
    """With a tokenizer in which every id is a word, so that every token is streamed as text."""
    model.save_pretrained(folder)
    words = {f"Ġw{token}": token for token in range(model.config.vocab_size)}
    tokenizer = Tokenizer(models.BPE(words, merges=[]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def prompt_logprobs(model: Any, text: torch.Tensor) -> torch.Tensor:
    logprobs = model(text).logits[0, :-1].float().log_softmax(dim=1)
    return logprobs.gather(1, text[0, 1:, None])[:, 0].cpu()


def random_prompts(count: int, length: int) -> torch.Tensor:
    ids = PROMPT_TOKEN_IDS
    return torch.randint(ids.start, ids.stop, (count, length), device="cuda")


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, each second, in a copy far larger than the cache."""
    source = torch.rand(2**28, device="cuda")
    target = torch.empty_like(source)
    copies = 20
    times = [seconds(lambda: [target.copy_(source) for _ in range(copies)]) for _ in range(REPEATS)]
    return 2 * copies * source.nbytes / median(times)


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else PUBLISHED_REPORT)
