"""The model, the peers' versions, and where everything is kept."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""Small enough that a cost outside the kernels shows. It also drafts for the dense model."""
LLAMA_CPP_VERSION = "0.3.38"
"""Of llama-cpp-python, whose source archive carries llama.cpp."""
VLLM_VERSION = "0.32.0"

PEERS = Path.home() / ".cache" / "headway-peers"
PEER_MODEL = PEERS / "model"
LLAMA_CPP = PEERS / f"llama.cpp-{LLAMA_CPP_VERSION}"
VLLM = PEERS / f"vllm-{VLLM_VERSION}"

REPOSITORY = Path(__file__).resolve().parent.parent
SCRATCH = REPOSITORY / "build" / "bench"
LATEST_REPORT = SCRATCH / "report.json"
PUBLISHED_REPORT = REPOSITORY / "benchmarks" / "results" / "cpu.json"
PUBLISHED_PICTURE = REPOSITORY / "docs" / "images" / "urgent-beside-bulk.svg"
