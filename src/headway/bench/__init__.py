"""Measures any OpenAI-compatible server on four language-model workloads."""
