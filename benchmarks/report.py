"""The record of one run of the comparison, which the tables and the picture are made from."""

import datetime
from pathlib import Path

from pydantic import BaseModel, Field

from benchmarks.machine import Machine
from benchmarks.plan import Plan, Server
from headway.bench import Workload
from headway.bench.results import Contention, ServerResults


class Trial(BaseModel):
    """One server, from its start with one set of settings to its stop."""

    server: Server
    settings: str
    ready_seconds: float
    resident_bytes: int
    peak_resident_bytes: int
    idle_cores: float
    others_cores: float
    """What the rest of the machine used during the workloads. Unless near 0, run again."""
    results: ServerResults

    def tokens_per_second(self, workload: Workload) -> float:
        return self.results.throughput[workload].tokens_per_second


class Report(BaseModel):
    date: datetime.date
    machine: Machine
    versions: dict[str, str]
    plan: Plan
    trials: list[Trial] = Field(default_factory=list)
    failures: list[str] = Field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Report":
        return Report.model_validate_json(path.read_bytes())

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.model_dump_json(indent=1) + "\n")

    def best(self, server: Server, workload: Workload) -> Trial | None:
        """The server's fastest settings for a throughput workload, if it ran that."""
        ran = [
            trial
            for trial in self.trials
            if trial.server is server and workload in trial.results.throughput
        ]
        return max(ran, key=lambda trial: trial.tokens_per_second(workload), default=None)

    def contentions(self) -> list[tuple[Trial, Contention]]:
        return [
            (trial, contention)
            for trial in self.trials
            if (contention := trial.results.urgent_beside_bulk) is not None
        ]
