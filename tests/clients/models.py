"""The models that the clients' server has."""

CHAT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
"""The smallest of its family that was trained to call tools."""
SCORED = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
