"""What one run of the comparison is asked to do."""

from enum import StrEnum

from pydantic import BaseModel

from headway.bench import Workload


class Server(StrEnum):
    HEADWAY = "headway"
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"

    @property
    def display_name(self) -> str:
        return {"headway": "Headway", "vllm": "vLLM"}.get(self.value, self.value)


class Plan(BaseModel):
    servers: list[Server]
    workloads: list[Workload]
    repeats: int
    urgent_repeats: int

    @property
    def is_whole(self) -> bool:
        return set(self.servers) == set(Server) and set(self.workloads) == set(Workload)
