"""The workloads' names, kept apart so that a command line can list them without importing more."""

from enum import StrEnum


class Workload(StrEnum):
    ONE_STREAM = "one-stream"
    SIXTEEN_STREAMS = "16-streams"
    PREFILL = "prefill"
    URGENT_BESIDE_BULK = "urgent-beside-bulk"
