"""The dashboard's routes, and its page in a real browser."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from tests.dashboard.hostile import ADMIN_KEY, DEPLOYMENT, JOB, MODEL, PLAIN_KEY, TENANT
from tests.jobs import batches
from tests.runtime.conftest import eventually
from tests.server.process import serving_all
from tests.server.wire import error_of

DATA = "**/dashboard/data?*"
MIDDLE_ROW = """async png => {
    const picture = await createImageBitmap(new Blob([new Uint8Array(png)]));
    const canvas = new OffscreenCanvas(picture.width, 1).getContext("2d");
    canvas.drawImage(picture, 0, -(picture.height >> 1));
    return [...canvas.getImageData(0, 0, picture.width, 1).data];
}"""


def give_key(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def open_page(page, server):
    page.goto(f"{server.url}/dashboard")
    give_key(page, ADMIN_KEY)
    expect(page.locator("#connection")).to_have_text("Live")


def open_with(page, server, *changes):
    """The page's clock stands still, and each second that it is given brings the next data."""
    data, changes = server.http.get("/dashboard/data").json(), list(changes)
    page.route(DATA, lambda route: route.fulfill(json=data | changes.pop(0)))
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#connection")).to_have_text("Live")


def tag(server, name):
    deployments = server.http.get("/dashboard/data").json()["deployments"]
    return next(each["tag"] for each in deployments if each["name"] == name)


def test_the_page_needs_no_key_has_a_strict_policy_and_is_not_hidden_by_an_app(server):
    assert server.http.get("/anything").json() == "the app's"
    with httpx.Client(base_url=server.url, follow_redirects=True) as stranger:
        for path in ("/dashboard", "/dashboard/", "/dashboard/static/main.js"):
            reply = stranger.get(path)
            assert reply.status_code == 200
            assert reply.headers["content-security-policy"].startswith("default-src 'none'; ")
            assert "unsafe" not in reply.headers["content-security-policy"]
        for name in ("missing.js", "..%2froutes.py", "%2e%2e", "%00"):
            assert stranger.get(f"/dashboard/static/{name}").status_code == 404


@pytest.mark.parametrize("seconds", ["", "soon", "nan", "-1", "61"])
def test_a_wrong_span_is_refused(server, seconds):
    reply = server.http.get("/dashboard/data", params={"seconds": seconds})
    assert error_of(reply, 400)["param"] == "seconds"


def test_it_asks_for_an_admin_key_and_keeps_it_out_of_urls(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#connection")).to_have_text("Key needed")
    for key, problem in (("wrong", "is wrong"), (PLAIN_KEY, "not an admin key"), ("ключ", "ASCII")):
        give_key(page, key)
        expect(page.locator("#key-problem")).to_contain_text(problem)
        expect(page.locator("main")).to_be_hidden()
    give_key(page, f" {ADMIN_KEY} ")
    expect(page.locator("main")).to_be_visible()
    page.reload()
    expect(page.locator("main")).to_be_visible()
    assert all(url.startswith(f"{server.url}/dashboard") and "secret" not in url for url in urls)


def test_it_keeps_asking_while_the_key_form_is_open_and_leaves_the_form_alone(page, server):
    page.goto(f"{server.url}/dashboard")
    give_key(page, "wrong")
    expect(page.locator("#key-problem")).to_contain_text("is wrong")
    page.keyboard.type("half")
    page.route(DATA, lambda route: route.abort())
    expect(page.locator("#trouble")).to_contain_text("does not answer")
    page.unroute(DATA)
    expect(page.locator("#connection")).to_have_text("Key needed")
    expect(page.get_by_label("Admin key")).to_be_focused()
    expect(page.get_by_label("Admin key")).to_have_value("half")
    expect(page.locator("#key-problem")).to_contain_text("is wrong")

    data = server.http.get("/dashboard/data").json()
    page.route(DATA, lambda route: route.fulfill(json=data))  # it has restarted without keys
    expect(page.locator("main")).to_be_visible()


def test_a_key_outlasts_the_refusal_of_a_request_from_before_it(page, server):
    page.goto(f"{server.url}/dashboard")
    expect(page.locator("#connection")).to_have_text("Key needed")
    held = []
    page.route(DATA, lambda route: held.append(route), times=1)
    while not held:
        page.wait_for_timeout(50)
    give_key(page, ADMIN_KEY)
    held[0].continue_()
    expect(page.locator("#connection")).to_have_text("Live")


def test_only_an_admin_cancels_from_the_dashboard(server):
    path, plain = "/dashboard/jobs/batch_0/cancel", {"Authorization": f"Bearer {PLAIN_KEY}"}
    assert error_of(server.http.post(path, headers=plain), 403)["code"] == "admin_key_required"
    assert error_of(server.http.post(path), 404)["param"] == "batch_id"

    other = SimpleNamespace(openai=server.openai.with_options(api_key=PLAIN_KEY))
    batch = batches.submit(other, [batches.request(n, **batches.ENDLESS) for n in range(2000)])
    assert server.http.post(f"/dashboard/jobs/{batch.id}/cancel").json()["tenant"] == "other"
    eventually(lambda: other.openai.batches.retrieve(batch.id).status == "cancelled")


def test_the_graph_has_replicas_nodes_handles_and_values(page, server):
    open_page(page, server)
    deployments = server.http.get("/status").json()["deployments"]
    first, second = next(each["replicas"] for each in deployments if each["name"] == DEPLOYMENT)
    box = page.locator(".box", has_text=DEPLOYMENT)
    for text in ("2 of 2 ready", first["node"]):
        expect(box).to_contain_text(text)
    expect(box.get_by_title(f"ready, pid {second['pid']}")).to_be_visible()
    expect(page.locator("#nodes")).to_contain_text("6 replicas")
    for kind, names in {"handle": ["__proto__", DEPLOYMENT], "value": ["double", "again"]}.items():
        graph = page.locator(".graph", has=page.locator(f".edge.{kind}"))
        expect(graph.locator(".layer b")).to_have_text(names)
        expect(graph.locator("path")).to_have_attribute("d", re.compile(r"^M\d"))


def test_a_job_and_urgent_work_show_with_hostile_names_as_text(page, server):
    lines = [batches.request(n, **batches.ENDLESS) for n in range(2000)]
    batch = batches.submit(server, lines, metadata={"name": JOB})
    open_page(page, server)
    job = page.locator(".job", has_text=batch.id)
    row = page.locator(".timeline-row", has_text=MODEL)
    expect(row.locator("path.bulk")).to_be_attached()
    assert server.complete(priority=-1).is_success
    page.get_by_label("60 s").check()
    expect(row.locator("path.interactive")).to_be_attached()
    expect(page.locator(".class.interactive tr", has_text="First token")).to_contain_text(
        re.compile(r"\d")
    )
    expect(job).to_contain_text(re.compile(r"[1-9][\d,]* of 2,000 done"))
    expect(job.locator(".name")).to_have_text([JOB, TENANT, MODEL])
    expect(page.locator("#queues .name")).to_have_text([MODEL, TENANT])
    expect(page.locator("#model option")).to_have_text([MODEL])

    assert page.locator(".planted").count() == 0
    for width in (1280, 340):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    job.get_by_role("button", name="Cancel").click()
    expect(page.locator("#cancel-which .name")).to_have_text([JOB, TENANT, MODEL])
    page.get_by_role("button", name="Cancel the job").click()
    assert batches.wait(server, batch).status == "cancelled"


def test_a_cancel_button_keeps_the_focus_as_jobs_advance_and_move(page, server):
    def job(id, completed):
        plain = {"tenant": "", "state": "in progress", "reasons": [], "can_cancel": True}
        return plain | {"id": id, "created_at": 1, "total": 9, "completed": completed, "failed": 0}

    before, after = [job("a", 0), job("b", 0)], [job("b", 1), job("a", 9)]
    open_with(page, server, {"jobs": before}, {"jobs": after})
    page.locator(".job button").last.focus()
    page.clock.run_for(1000)
    expect(page.locator(".job .counts")).to_have_text(["1 of 9 done", "9 of 9 done"])
    expect(page.locator(".job button").first).to_be_focused()


def test_queues_show_who_waits(page, server, tmp_path):
    open_page(page, server)
    ask = {"params": {"gate": str(tmp_path / "gate")}, "headers": {"X-Priority": "interactive"}}
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(server.http.get, "/wait", **ask) for _ in range(5)]
        try:
            row = page.locator("#queues tr", has_text=DEPLOYMENT)
            expect(row.locator("td")).to_have_text([TENANT, "3 + 2", "\N{EN DASH}", "\N{EN DASH}"])
            page.get_by_label("Deployment", exact=True).select_option(label=DEPLOYMENT)
            expect(page.locator(".class.interactive .depth b")).to_have_text(["2", "3"])
            expect(
                page.locator(".timeline-row", has_text=DEPLOYMENT).locator(".interactive")
            ).to_be_attached()
        finally:
            (tmp_path / "gate").touch()
    assert all(reply.result().is_success for reply in replies)


def test_the_timeline_joins_snapshots_and_marks_what_cuts_in(page, server):
    model, worker = tag(server, MODEL), tag(server, DEPLOYMENT)

    def snapshot(now, *turns):
        return {"devices": [device(now, turns)]}

    first = snapshot(109, [model, 1, 100, 104], [worker, -1, 104, 105], [model, 1, 105, 107])
    second = snapshot(110, [model, 1, 105, 108], [worker, 0, 109, 109.0001])
    open_with(page, server, first, second, snapshot(200))
    page.clock.run_for(1000)
    whole = page.locator(".whole")
    expect(whole.locator("path.bulk")).to_have_attribute("d", "M0 0H800V1H0ZM1000 0H1600V1H1000Z")
    expect(whole.locator("path.interactive")).to_have_attribute("d", "M800 0H1000V1H800Z")
    expect(whole.locator("path.normal")).to_have_attribute("d", "M1800 0H1802V1H1800Z")
    expect(whole.locator(".marker")).to_have_attribute("style", "left: 40%;")
    expect(whole.locator(".figure")).to_have_text("80% busy1 cut-in")
    colours = whole.locator("path").evaluate_all("all => all.map(p => getComputedStyle(p).fill)")
    assert len(set(colours)) == 3

    page.get_by_role("button", name="Freeze").click()
    with page.expect_response(DATA):
        page.clock.run_for(1000)
    track = whole.locator(".track")
    track.hover(position={"x": 0.45 * track.bounding_box()["width"], "y": 10})
    expect(page.locator(".tip")).to_have_text(f"{DEPLOYMENT}interactive, 1 s")
    page.get_by_role("button", name="Freeze").click()
    expect(whole.locator(".figure")).to_contain_text("0 cut-ins")


def device(now, turns=(), **fields):
    plain = {"id": 1, "host": "host", "name": "cpu", "known_from": None, "tags": []}
    return plain | {"now": now, "turns": turns} | fields


def test_every_urgent_turn_is_drawn_however_short_and_marked_however_late(page, server):
    """Each comes 0.1 s after bulk work let go, as on a busy machine, and lasts 0.1 ms."""
    model, turns = tag(server, MODEL), []
    for start in (100 + n * 0.241 for n in range(40)):
        turns += [[model, 1, start, start + 0.1], [model, -1, start + 0.2, start + 0.2001]]
    turns += [[model, 1, 109.64, 109.7], [model, -1, 109.9999, 110]]  # bulk work had ended
    open_with(page, server, {"devices": [device(110, turns)]})
    expect(page.locator(".whole .figure small")).to_have_text("40 cut-ins")
    rgba = page.evaluate(MIDDLE_ROW, list(page.locator(".whole svg").screenshot()))
    pixels = zip(rgba[::4], rgba[2::4], strict=True)
    oranges = "".join("x" if red > blue + 100 else " " for red, blue in pixels)
    assert len(oranges.split()) == 41


def test_turns_that_a_late_snapshot_missed_are_asked_for_again(page, server):
    nows, reaches = (100, 101, 108, 109, 110), []
    open_with(page, server, *({"devices": [device(now, host=str(now))]} for now in nows))
    for now in nows[1:]:
        with page.expect_response(DATA) as answer:
            page.clock.run_for(1000)
        reaches.append(int(httpx.URL(answer.value.url).params["seconds"]))
        expect(page.locator(".whole .label small")).to_have_text(str(now))
    assert reaches == [3, 3, 10, 3]


def test_each_node_has_its_replicas_and_devices_and_a_silent_one_says_so(page, server):
    nodes = ["a" * 56, "b" * 56]  # as Ray names them
    deployments = server.http.get("/dashboard/data").json()["deployments"]
    (model,) = (each for each in deployments if each["name"] == MODEL)
    places = [
        (nodes[0], "ready"),
        (nodes[1], "unresponsive"),
        (nodes[1], "ready"),
        (None, "starting"),
    ]
    replicas = [{"node": node, "state": state, "pid": 1} for node, state in places]
    cluster = {"deployments": [model | {"replicas": replicas, "wanted_replicas": 4}]}
    first = device(10, [[model["tag"], 1, 0, 5]], id=1, host="one", name="cuda:0")
    second = device(9000, [[model["tag"], -1, 8999, 9000]], id=2, host="two", name="cuda:0")
    open_with(page, server, cluster | {"devices": [first, second]}, cluster | {"devices": [first]})
    expect(page.locator("#nodes li")).to_have_text(
        ["Nodeaaaaaaaa1 replica", "Nodebbbbbbbb2 replicas", "no node yet1 replica"]
    )
    expect(page.locator(".box.unhealthy .facts")).to_have_text("2 of 4 ready · 1 unresponsive")
    expect(page.locator(".whole .label")).to_have_text(["cuda:0one", "cuda:0two"])
    expect(page.locator(".whole .figure b")).to_have_text(["50% busy", "10% busy"])
    page.clock.run_for(1000)
    expect(page.locator(".whole .figure small")).to_have_text(["0 cut-ins", "not answering"])


def test_latencies_are_of_the_last_minute_once_the_page_has_seen_one(page, server):
    def snapshot(at, counts):
        row = {"tag": 1, "priority": "bulk", "measure": "duration", "counts": counts}
        load = {
            "at": at,
            "is_complete": True,
            "bounds": [0.1, 0.2],
            "queues": [],
            "latencies": [row],
        }
        return {"load": load}

    open_with(page, server, snapshot(0, [90, 0, 10]), snapshot(60, [90, 100, 10]))
    cells = page.locator(".class.bulk tr", has_text="Whole request").locator("td")
    expect(cells).to_have_text(["< 100 ms", "> 200 ms"])
    expect(page.locator("#period")).to_contain_text("since the server started")
    page.clock.run_for(1000)
    expect(cells).to_have_text(["150 ms", "195 ms"])
    expect(page.locator("#period")).to_contain_text("the last 60 s")


def test_a_prompt_is_streamed_at_the_chosen_priority(page, server):
    open_page(page, server)
    page.get_by_label("Prompt").fill("Hello")
    page.get_by_label("normal").check()
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_role("button", name="Send").click()
    assert sent.value.headers["x-priority"] == "normal"
    assert sent.value.post_data_json.items() >= {"model": MODEL, "stream": True}.items()
    expect(page.locator("#reply-note")).to_contain_text(re.compile(r"\d tokens?|was empty"))

    page.get_by_label("Prompt").fill("long " * 3000)
    page.keyboard.press("Enter")
    expect(page.locator("#reply-problem")).to_contain_text("2048")

    page.route("**/v1/chat/completions", lambda route: None)  # it is never answered
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#reply-note")).to_have_text("Waiting for the first token")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.locator("#reply-note")).to_have_text("Stopped")


def test_a_base_models_reply_is_text_and_a_broken_stream_says_so(page, server):
    refusal = {"error": {"message": "this model has no chat template", "param": "messages"}}
    stream = 'data: {"choices": [{"text": "<b class=planted>é"}]}\n\n'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=400, json=refusal))
    page.route("**/v1/completions", lambda route: route.fulfill(body=stream))
    open_page(page, server)
    page.get_by_label("Prompt").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.locator("#answer")).to_have_text("<b class=planted>é")
    expect(page.locator("#reply-problem")).to_contain_text("connection to the server was lost")


def test_a_hidden_tab_asks_for_nothing(page, server):
    hide = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    open_with(page, server, {})
    page.evaluate("asked = 0; fetch = () => new Promise(() => asked++); null")
    page.evaluate(hide, True)
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0
    page.evaluate(hide, False)
    assert page.evaluate("asked") == 1


def add_an_app(server):
    """As the page advises, but by address, since "auto" might find another test's server."""
    sockets = psutil.Process(server.process.pid).net_connections("unix")
    address = next(each.laddr for each in sockets if each.laddr.endswith("/sock"))
    program = f"""import headway, headway.serve as serve
headway.init(address={address!r})
serve.run(serve.deployment(lambda: 1, name="late").bind())"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_it_says_when_nothing_is_served_and_when_the_server_is_gone_or_back(page):
    with serving_all() as server:
        page.goto(f"{server.url}/dashboard")
        expect(page.locator("#nothing")).to_contain_text("headway serve module:app")
        expect(page.locator("#nothing")).to_be_visible()
        add_an_app(server)
        expect(page.locator(".box")).to_contain_text("late")
        expect(page.locator("#nothing")).to_be_hidden()
    expect(page.locator("#trouble")).to_be_visible()
    expect(page.locator("#trouble")).to_contain_text("The server does not answer")
    with serving_all(f"--port={httpx.URL(server.url).port}"):
        expect(page.locator("#trouble")).to_be_hidden()
        expect(page.locator("#connection")).to_have_text("Live")
