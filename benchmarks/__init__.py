"""Headway beside llama.cpp and vLLM, in one run. See docs/reference/benchmarks.md."""
