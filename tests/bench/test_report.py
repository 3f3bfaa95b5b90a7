"""The comparison's tables and picture, from made-up figures."""

import datetime
from xml.etree import ElementTree

import pytest

from benchmarks.machine import Limits, Machine
from benchmarks.picture import draw
from benchmarks.plan import Plan, Server
from benchmarks.report import Report, Trial
from benchmarks.tables import markdown
from headway.bench import Workload
from headway.bench.results import Contention, ContentionRun, Latency, ServerResults, Throughput


def trial(server, settings, one_stream, prefill, urgent_seconds):
    run = ContentionRun(
        idle=[Latency(first_token_seconds=0.1, total_seconds=1)],
        beside_job=[Latency(first_token_seconds=0.3, total_seconds=urgent_seconds)],
        job_alone_seconds=17,
        job_beside_urgent_seconds=20,
    )
    throughput = {
        Workload.ONE_STREAM: Throughput(runs=[one_stream]),
        Workload.PREFILL: Throughput(runs=[prefill]),
    }
    return Trial(
        server=server,
        settings=settings,
        ready_seconds=1,
        resident_bytes=10**8,
        peak_resident_bytes=10**9,
        idle_cores=0,
        others_cores=0,
        results=ServerResults(
            model="model", throughput=throughput, urgent_beside_bulk=Contention(runs=[run])
        ),
    )


@pytest.fixture
def report():
    limits = Limits(read_bytes_per_second=26.9e9, flops=247.7e9)
    return Report(
        date=datetime.date(2000, 1, 1),
        machine=Machine(cpu="A CPU", cores=2, vector_extensions=["avx2"], limits=limits),
        versions={},
        plan=Plan(servers=list(Server), workloads=list(Workload), repeats=1, urgent_repeats=1),
        trials=[
            trial(Server.HEADWAY, "defaults", one_stream=90, prefill=600, urgent_seconds=1.1),
            trial(Server.LLAMA_CPP, "a", one_stream=60, prefill=100, urgent_seconds=5),
            trial(Server.LLAMA_CPP, "b", one_stream=40, prefill=200, urgent_seconds=6),
            trial(Server.VLLM, "c", one_stream=20, prefill=500, urgent_seconds=7),
        ],
    )


def test_ratios_are_against_the_better_peer_at_its_best_settings(report):
    lines = markdown(report).splitlines()
    assert "| one-stream | 90.0 | 60.0 | 20.0 | **1.50x** | 100.0 | 90% |" in lines
    assert "| prefill | 600.0 | 200.0 | 500.0 | **1.20x** | 999.9 | 60% |" in lines
    assert "| vLLM, `c` | 1,000 ms | 7,000 ms | 7.00x | 3.00x | 1 | 17.0 s | 90% |" in lines


def test_a_run_without_peers_has_no_ratio(report):
    report.plan.servers = [Server.HEADWAY]
    report.trials = report.trials[:1]
    assert "| one-stream | 90.0 |  | 100.0 | 90% |" in markdown(report).splitlines()


def test_a_saved_report_gives_the_same_picture(report, tmp_path):
    report.save(tmp_path / "report.json")
    draw(report, tmp_path / "first.svg")
    draw(Report.load(tmp_path / "report.json"), tmp_path / "second.svg")
    picture = (tmp_path / "first.svg").read_text()
    assert picture == (tmp_path / "second.svg").read_text()
    assert ElementTree.fromstring(picture).tag.endswith("svg")
    assert "7.00\N{MULTIPLICATION SIGN}" in picture
