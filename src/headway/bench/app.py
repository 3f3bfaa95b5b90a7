"""Measures a running app through its handle."""

from typing import Any

import uvloop
from rich.table import Column, Table
from rich.text import Text

from headway.bench.load import Load, measure
from headway.bench.summary import Summary
from headway.exceptions import HeadwayError


def measure_app(handle: Any, argument: object, load: Load) -> Summary:
    """Raises `HeadwayError`, with the cause, if any call fails."""
    try:
        return uvloop.run(measure(lambda _: handle.remote(argument), load))
    except HeadwayError as error:
        raise HeadwayError(f"a call failed, so there are no figures: {error}") from error


def summary_table(target: str, summary: Summary) -> Table:
    table = Table("measure", Column("value", justify="right"), title=Text(target))
    table.add_row("clients", f"{summary.clients:,}")
    table.add_row("requests", f"{summary.requests:,}")
    table.add_row("seconds", f"{summary.seconds:,.2f}")
    table.add_row("requests/s", f"{summary.requests_per_second:,.1f}", end_section=True)
    for name, milliseconds in summary.latency_ms:
        table.add_row(f"latency, {name}", f"{milliseconds:,.3f} ms")
    return table
