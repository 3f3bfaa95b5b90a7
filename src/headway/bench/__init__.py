"""Measures an app, or any OpenAI-compatible server on four language-model workloads.

The command line lists the workloads, so this module imports nothing more.
"""

from enum import StrEnum


class Workload(StrEnum):
    ONE_STREAM = "one-stream"
    SIXTEEN_STREAMS = "16-streams"
    PREFILL = "prefill"
    URGENT_BESIDE_BULK = "urgent-beside-bulk"
