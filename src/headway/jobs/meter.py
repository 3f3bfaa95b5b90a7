"""Counts a server's jobs and their lines."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from headway.jobs.records import Batch, Status
from headway.jobs.results import LineResult
from headway.telemetry.stats import Tenants


@dataclass
class JobFigures:
    """By tenant. What has ended is counted from the server's start."""

    unended: Counter[tuple[str, Status]] = field(default_factory=Counter)
    paused: Counter[str] = field(default_factory=Counter)
    lines_left: Counter[str] = field(default_factory=Counter)
    ended: Counter[tuple[str, Status]] = field(default_factory=Counter)
    lines: Counter[tuple[str, str]] = field(default_factory=Counter)
    """That were completed, and that failed."""


class JobMeter:
    def __init__(self) -> None:
        self._tenants = Tenants()
        self._ended = Counter[tuple[str, Status]]()
        self._lines = Counter[tuple[str, str]]()

    def recorded(self, batch: Batch, results: list[LineResult]) -> None:
        tenant, failed = self._tenants.label(batch.tenant), sum(r.tally.failed for r in results)
        self._lines[tenant, "completed"] += len(results) - failed
        self._lines[tenant, "failed"] += failed

    def ended(self, batch: Batch) -> None:
        self._ended[self._tenants.label(batch.tenant), batch.status] += 1

    def read(self, batches: Iterable[Batch]) -> JobFigures:
        figures = JobFigures(ended=self._ended.copy(), lines=self._lines.copy())
        for batch in batches:
            if not batch.has_ended:
                tenant, tally = self._tenants.label(batch.tenant), batch.tally
                figures.unended[tenant, batch.status] += 1
                figures.paused[tenant] += bool(batch.problems)
                figures.lines_left[tenant] += tally.total - tally.completed - tally.failed
        return figures
