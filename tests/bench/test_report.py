"""The comparison's tables and picture, from made-up figures."""

import datetime
from xml.etree import ElementTree

import pytest

from benchmarks.machine import Machine
from benchmarks.picture import draw
from benchmarks.plan import Load, Model, Server
from benchmarks.report import Comparison, Report, Trial
from benchmarks.tables import markdown
from headway.bench.results import Contention, ContentionRun, Latency

MACHINE = Machine(cpu="A CPU", cores=2, vector_extensions=["avx2"], date=datetime.date(2000, 1, 1))


def trial(server, settings, **results):
    return Trial(server=server, settings=settings, ready_seconds=1, resident_bytes=1, **results)


def contention(urgent_seconds):
    run = ContentionRun(
        idle=[Latency(first_token_seconds=0.1, total_seconds=1)],
        beside_job=[Latency(first_token_seconds=0.3, total_seconds=urgent_seconds)],
        job_alone_seconds=17,
        job_beside_urgent_seconds=20,
    )
    return Contention(runs=[run])


def comparison(load, *trials, **more):
    return Comparison(model=Model.DENSE, load=load, machine=MACHINE, trials=trials, **more)


@pytest.fixture
def report():
    lone = comparison(
        Load.LONE,
        trial(Server.HEADWAY, "a", rates={"stream": [90, 45, 90], "prefill": [600, 300, 600]}),
        trial(Server.HEADWAY, "b", rates={"stream": [99, 49.5, 80], "prefill": [600, 300, 600]}),
        trial(Server.LLAMA_CPP, "c", rates={"stream": [60, 30, 30], "prefill": [100, 50, 100]}),
        trial(Server.LLAMA_CPP, "d", rates={"stream": [40, 20, 40], "prefill": [200, 100, 200]}),
        trial(Server.LLAMA_CPP, "dropped", rates={"stream": [50], "prefill": [50]}),
        limits={"stream": [100, 50, 100]},
    )
    urgent = comparison(
        Load.URGENT,
        trial(Server.HEADWAY, "a", contention=contention(1.1)),
        trial(Server.LLAMA_CPP, "e", contention=contention(7)),
    )
    return Report(comparisons=[lone, urgent])


def test_a_lead_is_the_median_of_the_rounds_against_the_peer_at_its_best(report):
    text = markdown(report)
    assert "| stream | 90.0 |  | 40.0 (`d`) | **2.25x** | 90% |" in text
    assert "| with `b` | 80.0 | 1.10x | 40.0 (`d`) | **2.48x** |  |" in text
    assert "| prefill | 600.0 |  | 200.0 (`d`) | **3.00x** |  |" in text
    assert "llama.cpp, `e` | 1.00 s | 7.00x | 7.00x | 1.00x | 3.00x | 1 | 17.0 s | 90% |" in text


def test_a_comparison_replaces_the_last_of_its_model_and_load(report):
    report.add(comparison(Load.LONE, trial(Server.HEADWAY, "a", rates={"stream": [70]})))
    assert [each.load for each in report.comparisons] == [Load.LONE, Load.URGENT]
    assert "| stream | 70.0 |" in markdown(report).splitlines()


def test_a_saved_report_gives_the_same_picture(report, tmp_path):
    report.save(tmp_path / "report.json")
    draw(report, tmp_path / "first.svg")
    draw(Report.load(tmp_path / "report.json"), tmp_path / "second.svg")
    picture = (tmp_path / "first.svg").read_text()
    assert picture == (tmp_path / "second.svg").read_text()
    assert ElementTree.fromstring(picture).tag.endswith("svg")
    assert "7.00\N{MULTIPLICATION SIGN}" in picture
