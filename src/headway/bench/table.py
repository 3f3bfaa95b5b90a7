"""One server's results, for the terminal."""

from rich.table import Column, Table
from rich.text import Text

from headway.bench.names import Workload
from headway.bench.results import Contention, Latency, Results


def results_table(results: Results) -> Table:
    table = Table(
        Column("workload", no_wrap=True),
        "measure",
        Column("median", justify="right"),
        "detail",
        title=Text(results.model),
    )
    for workload, throughput in results.throughput.items():
        unit = "prompt tokens/s" if workload is Workload.PREFILL else "output tokens/s"
        runs = throughput.runs
        spread = f"{min(runs):,.1f} to {max(runs):,.1f}" if len(runs) > 1 else "one run"
        table.add_row(workload, unit, f"{throughput.tokens_per_second:,.1f}", spread)
    if results.urgent_beside_bulk is not None:
        _add_contention(table, results.urgent_beside_bulk)
    return table


def _add_contention(table: Table, contention: Contention) -> None:
    idle, busy = Latency.median_of(contention.idle), Latency.median_of(contention.beside_job)
    table.add_section()
    table.add_row(
        Workload.URGENT_BESIDE_BULK,
        "total time",
        f"{contention.slowdown:.2f}x",
        _change(idle.total_seconds, busy.total_seconds),
    )
    table.add_row(
        "",
        "first token",
        f"{contention.first_token_slowdown:.2f}x",
        _change(idle.first_token_seconds, busy.first_token_seconds),
    )
    table.add_row(
        "",
        "bulk kept",
        f"{contention.bulk_kept:.0%}",
        f"job alone: {contention.job_alone_seconds:,.1f} s",
    )


def _change(idle_seconds: float, busy_seconds: float) -> str:
    return f"{idle_seconds * 1e3:,.0f} -> {busy_seconds * 1e3:,.0f} ms"
