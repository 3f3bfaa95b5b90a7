"""Headway beside llama.cpp and vLLM, in one run on one machine. See docs/benchmarks.md."""
