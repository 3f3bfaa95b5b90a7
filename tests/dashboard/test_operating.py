"""What an operator sees as jobs and processes come and go, each on a server of its own."""

import os
import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.jobs.batches import ENDLESS, done, request, submit, wait
from tests.server.process import serving, serving_all

GPUS = """
from headway import serve
import os

@serve.deployment(device="cuda")
class Gpu:
    def __init__(self, visible, other=None):
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        self.other = other

    async def __call__(self):
        if self.other:
            await self.other.options(priority="interactive").remote()

app = Gpu.options(name="first").bind("0", Gpu.options(name="second").bind("1"))
"""


def job(page, name):
    return page.locator(".job", has=page.get_by_text(name, exact=True))


def expect_job(page, name, state, text):
    expect(job(page, name).locator(".status")).to_have_text(state)
    expect(job(page, name)).to_contain_text(text)


def test_each_job_has_its_name_state_and_reason_also_after_a_restart(page, tiny_model, tmp_path):
    flag = f"--data-dir={tmp_path}"
    endless = [request(n, **ENDLESS) for n in range(5000)]
    ended = {
        "good": ("completed", "1 of 1 done"),
        "mixed": ("partly failed", re.compile("1 of 2 done, 1 failed.*n must be")),
        "bad": ("failed", re.compile("0 of 1 done, 1 failed.*n must be")),
        "in.jsonl": ("failed", "line 1"),
        "late": ("expired", "its window of 1s ended"),
        "unwanted": ("cancelled", re.compile(r"of 5,000 done, [\d,]+ not answered")),
    }
    with serving(tiny_model, flag) as server:

        def start(name, requests, **fields):
            return submit(server, requests, metadata={"name": name}, **fields)

        page.goto(f"{server.url}/dashboard")
        expect(page.locator("#no-jobs")).to_be_visible()
        prompt_at = page.get_by_label("Prompt").evaluate("box => box.offsetTop")
        start("good", [request(0)])
        start("mixed", [request(0), request(1, n=0)])
        start("bad", [request(0, n=0)])
        submit(server, b"not JSON")
        start("late", endless, completion_window="1s")
        unwanted = wait(server, start("unwanted", endless), done)
        for n in range(13):
            wait(server, start(f"long {n}", endless[:1000]), lambda now: now.in_progress_at)

        cancel = job(page, "unwanted").get_by_role("button", name="Cancel")
        cancel.click()
        page.get_by_role("button", name="Keep it").click()
        assert server.openai.batches.retrieve(unwanted.id).status == "in_progress"
        cancel.click()
        page.get_by_role("button", name="Cancel the job").click()
        for name, (state, text) in ended.items():
            expect_job(page, name, state, text)
        expect(cancel).to_be_hidden()
        expect(page.locator(".job")).to_have_count(19)
        assert page.get_by_label("Prompt").evaluate("box => box.offsetTop") == prompt_at

    with serving_all(flag, f"--port={httpx.URL(server.url).port}"):
        expect(page.locator("#job-counts")).to_have_text("13 unfinished (13 paused) · 6 ended")
        expect_job(page, "long 12", "paused", "'model' is not served")
        for name, (state, text) in ended.items():
            expect_job(page, name, state, text)
        job(page, "long 12").get_by_role("button", name="Cancel").click()
        page.get_by_role("button", name="Cancel the job").click()
        expect_job(page, "long 12", "cancelled", "not answered")


@pytest.fixture(scope="module")
def engine(tiny_model):
    with serving(tiny_model) as server:
        yield server


def test_a_killed_replica_leaves_a_trace(page, engine):
    (pid,) = engine.replicas("model")
    os.kill(pid, signal.SIGKILL)
    page.goto(f"{engine.url}/dashboard")
    expect(page.locator(".box .facts")).to_have_text("1 of 1 ready · 1 died")
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#recent-deaths")).to_contain_text("1 process died")
    (death,) = engine.http.get("/status").json()["deaths"]
    for text in ("model", f"pid {pid}", death["cause"]):
        expect(page.locator("#deaths li")).to_contain_text(text)


def test_the_light_is_not_green_without_a_controller(page, engine):
    """The real one is back too soon for the page to be sure of seeing it."""
    data = engine.http.get("/dashboard/data").json() | {"problem": "the controller has died"}
    page.route("**/dashboard/data?*", lambda route: route.fulfill(json=data))
    page.goto(f"{engine.url}/dashboard")
    expect(page.locator("#connection")).to_have_text("Unhealthy")
    expect(page.locator("#trouble")).to_contain_text("the controller has died")
    expect(page.locator(".replica")).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_an_upstream_shows_its_models_answers_a_prompt_and_is_missed(page, tiny_model):
    with serving(tiny_model) as engine, serving_all(f"--upstream={engine.url}") as front:
        page.goto(f"{front.url}/dashboard")
        address = engine.url.removeprefix("http://")
        expect(page.locator(".box p .name")).to_have_text([f"upstream {address}", "model"])
        expect(page.locator("#devices")).to_contain_text("upstream engine's devices cannot be seen")
        page.get_by_label("Prompt").fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator("#reply-note")).to_contain_text(re.compile(r"\d tokens?|was empty"))
        times = page.locator(".class.interactive tr", has_text="Whole request").locator("td")
        expect(times).to_have_text([re.compile(r"\d")] * 2)

        engine.process.kill()
        expect(page.locator("#connection")).to_have_text("Unhealthy")
        expect(page.locator(".box.unhealthy .problem")).to_contain_text(address)


def test_each_gpu_has_a_strip_with_its_own_deployments(page, tmp_path):
    """Taking turns on a GPU needs only its name."""
    (tmp_path / "gpus.py").write_text(GPUS)
    with serving_all("gpus:app", cwd=tmp_path) as server:
        assert server.http.post("/", headers={"X-Priority": "bulk"}).is_success
        page.goto(f"{server.url}/dashboard")
        page.get_by_label("60 s").check()
        expect(page.locator(".whole .label b")).to_have_text(["cuda:0", "cuda:1"])
        for n, (name, kind) in enumerate([("first", "bulk"), ("second", "interactive")]):
            row = page.locator(".device").nth(n).locator(".timeline-row:not(.whole)")
            expect(row.locator(".label")).to_have_text(name)
            expect(row.locator(f"path.{kind}")).to_be_attached()
