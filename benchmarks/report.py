"""The record of the comparison, which the tables and the picture are made from."""

from pathlib import Path
from statistics import median

from pydantic import BaseModel, Field

from benchmarks.machine import Machine
from benchmarks.plan import Load, Model, Server
from headway.bench.results import Contention


class Trial(BaseModel):
    """One server with one set of settings, under one load."""

    server: Server
    settings: str
    ready_seconds: float
    resident_bytes: int
    """When it was ready."""
    rates: dict[str, list[float]] = Field(default_factory=dict)
    """Each figure's tokens a second, round by round."""
    contention: Contention | None = None


class Comparison(BaseModel):
    """The trials of one model and load. They took turns, so drift touched them all alike."""

    model: Model
    load: Load
    machine: Machine
    trials: list[Trial]
    limits: dict[str, list[float]] = Field(default_factory=dict)
    """The most that the machine could give for each figure, round by round."""
    others_cores: float = 0
    """What the rest of the machine used meanwhile. Unless it is near 0, run again."""

    def best(self, server: Server, figure: str) -> Trial | None:
        """The server's fastest settings, among those that were never dropped as too slow."""
        trials = [each for each in self.trials if each.server is server and each.rates]
        rates = {index: each.rates[figure] for index, each in enumerate(trials)}
        best = max(rates, key=lambda i: (len(rates[i]), median(rates[i])), default=None)
        return None if best is None else trials[best]


class Report(BaseModel):
    comparisons: list[Comparison] = Field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Report":
        return Report.model_validate_json(path.read_bytes())

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.model_dump_json(indent=1, exclude_defaults=True) + "\n")

    def add(self, comparison: Comparison) -> None:
        """It replaces any earlier comparison of its model and load."""
        by_key = {(each.model, each.load): each for each in [*self.comparisons, comparison]}
        keys = [(model, load) for model in Model for load in Load]
        self.comparisons = [by_key[key] for key in keys if key in by_key]

    def contentions(self) -> list[tuple[Comparison, Trial, Contention]]:
        return [
            (comparison, trial, trial.contention)
            for comparison in self.comparisons
            for trial in comparison.trials
            if trial.contention
        ]


def median_ratio(rates: list[float], others: list[float]) -> float:
    return median(rate / other for rate, other in zip(rates, others, strict=True))
