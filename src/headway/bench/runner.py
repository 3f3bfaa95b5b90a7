"""Runs workloads on one server, and gathers what they measure."""

import uvloop

from headway.bench import workloads
from headway.bench.client import Client
from headway.bench.names import Workload
from headway.bench.results import Contention, Results, Throughput

_THROUGHPUT_WORKLOADS = {
    Workload.ONE_STREAM: workloads.one_stream,
    Workload.SIXTEEN_STREAMS: workloads.sixteen_streams,
    Workload.PREFILL: workloads.prefill,
}


def warm_up(client: Client) -> Results:
    """Readies the server for measuring, and returns empty results for `run_once` to fill."""
    results = Results(model=uvloop.run(client.model()))
    uvloop.run(workloads.warm_up(client.complete))
    return results


def run_once(client: Client, workload: Workload, results: Results) -> None:
    """Adds one repeat of `workload` to `results`. Raises `HeadwayError` if any request fails."""
    if workload is Workload.URGENT_BESIDE_BULK:
        run = uvloop.run(workloads.urgent_beside_bulk(client.complete))
        results.urgent_beside_bulk = results.urgent_beside_bulk or Contention(runs=[])
        results.urgent_beside_bulk.runs.append(run)
    else:
        rate = uvloop.run(_THROUGHPUT_WORKLOADS[workload](client.complete))
        results.throughput.setdefault(workload, Throughput(runs=[])).runs.append(rate)
