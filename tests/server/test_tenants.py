"""A server that teams share. Endless requests make the outcomes independent of timing."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import Event

import httpx
import pytest

from tests.jobs.batches import done, outcome, request, submit, wait
from tests.runtime.conftest import eventually
from tests.server.process import PATIENCE, run_headway, serving_all
from tests.server.wire import error_of, reply_of
from tests.tiny import write_checkpoint

CONTEXT, SLOTS = 2**16, 8
ENDLESS = {"prompt": "Hello", "max_tokens": CONTEXT - 100, "n": 64, "ignore_eos": True}

KEYS = """keys = [
    {key = "sk-admin", tenant = "operations", admin = true},
    {key = "sk-acme", tenant = "acme"},
    {key = "sk-acme-limited", tenant = "acme", best_priority = 20},
    {key = "sk-acme-patient", tenant = "acme", priority = 20},
    {key = "sk-zenith", tenant = "zenith"},
]"""

APP = """
import headway
from fastapi import FastAPI, Request
from headway import serve

api = FastAPI()

@headway.remote
def urgency():
    return headway.current_urgency().priority, headway.current_urgency().tenant

@serve.deployment(priority="interactive")
@serve.ingress(api)
class App:
    def __init__(self, llm):
        self.llm = llm

    @api.post("/relay")
    async def relay(self, body: dict):
        return await self.llm.completions.remote(**body)

    @api.api_route("/{path:path}", methods=["GET", "POST"])
    async def anything(self, request: Request):
        own, raised = urgency.remote(), urgency.options(priority=-50).remote()
        return {"urgency": await own, "raised": await raised, "headers": request.headers}

hidden = serve.deployment(lambda: "raised", name="hidden", route_prefix="/dashboard").bind()
app = App.bind(serve.model("model", max_num_seqs=%d, starvation_seconds=1e6))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "model").mkdir()
    write_checkpoint(folder / "model", max_position_embeddings=CONTEXT)
    (folder / "main.py").write_text(APP % SLOTS)
    (folder / "keys.toml").write_text(KEYS)
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    flags = "--keys=keys.toml", "--starvation-seconds=1e6"
    with serving_all("main:app", "main:hidden", *flags, cwd=folder) as server:
        yield server
        assert "sk-" not in server.log() + server.ready_message


@pytest.fixture(scope="module")
def holder(shared):
    """The server as the holder of a key sees it."""
    with ExitStack() as clients:

        def holder(name):
            headers = {"Authorization": f"Bearer sk-{name}"}
            http = httpx.Client(base_url=shared.url, headers=headers, timeout=PATIENCE)
            official = shared.openai.with_options(api_key=f"sk-{name}")
            return replace(shared, http=clients.enter_context(http), openai=official)

        yield holder


@contextmanager
def holding_every_slot(server, priority):
    body = {**ENDLESS, "stream": True, "priority": priority}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200
        yield


@pytest.mark.parametrize("path", ["/status", "/status%0A", "/metrics", "/dashboard/data"])
def test_only_an_admin_sees_every_tenants_work(shared, holder, path):
    assert error_of(shared.http.get(path), 401)["code"] == "invalid_api_key"
    assert error_of(holder("acme").http.get(path), 403)["code"] == "admin_key_required"
    assert holder("admin").http.head(path).status_code not in (401, 403)


def test_no_path_leads_to_the_app_without_a_key(shared, holder):
    static = "/dashboard/static/"
    needing_none = "/health", "/health%0A", "/dashboard", "/dashboard/", static, static + "missing"
    climbing = static + "%2e%2e/%2e%2e/page", static + "..%2fdata"
    for path in (*needing_none, *climbing):
        for method in ("GET", "POST"):
            reply = shared.http.request(method, path)
            assert reply.status_code != 401
            assert '"raised"' not in reply.text
    for path in ("/", "/page", "/health/", "/healthy", "/dashboards", "/page?/health"):
        assert shared.http.get(path).status_code == 401
        assert "raised" in reply_of(holder("acme").http.get(path))


def test_an_app_under_a_path_of_the_servers_is_named(shared):
    assert "The app main cannot answer at /dashboard" in shared.log()


def test_an_app_gets_the_keys_tenant_and_priorities(holder):
    def seen(name, headers=None):
        reply = holder(name).http.get("/", headers=headers)
        return (
            *reply.json()["urgency"],
            reply.json()["raised"][0],
            reply.headers.get("X-Best-Priority"),
        )

    assert seen("zenith") == (-10, "zenith", -50, None)
    assert seen("acme-patient") == (20, "acme", -50, None)
    assert seen("acme-patient", {"X-Priority": "3"}) == (3, "acme", -50, None)
    assert seen("acme-limited") == (20, "acme", 20, "20")
    assert seen("acme-limited", {"X-Priority": "3"}) == (20, "acme", 20, "20")


def test_an_app_never_sees_a_key_and_keeps_its_own_authorization(shared):
    both = shared.http.get(
        "/", headers={"Authorization": "bearer sk-acme", "x-api-key": "sk-admin"}
    )
    assert ("sk-" in both.text, reply_of(both)["urgency"][1]) == (False, "acme")
    own = shared.http.get("/", headers={"Authorization": "Bearer mine", "x-api-key": "sk-acme"})
    assert ("sk-" in own.text, reply_of(own)["headers"]["authorization"]) == (False, "Bearer mine")


@pytest.mark.parametrize(
    ("path", "headers", "fields"),
    [
        ("/v1/completions", {"X-Priority": "interactive"}, {}),
        ("/v1/completions", {}, {"priority": -1}),
        ("/v1/completions", {}, {"service_tier": "priority"}),
        ("/relay", {}, {"priority": -1}),
    ],
)
def test_a_limited_key_cannot_take_a_slot_from_better_work(holder, path, headers, fields):
    body, limited = {"prompt": "Hello", "max_tokens": 1, **fields}, holder("acme-limited")
    with holding_every_slot(holder("acme"), 15):
        assert reply_of(holder("acme-patient").http.post(path, json=body, headers=headers))
        late = limited.http.post(path, json=body, headers={"X-Timeout": "0.2", **headers})
        assert error_of(late, 504)["code"] == "deadline_exceeded"
    assert reply_of(limited.http.post(path, json=body, headers=headers))["choices"]


def test_a_limited_keys_job_waits_whatever_its_lines_ask_for(holder):
    acme, lines = holder("acme"), [request(0, priority=-5), request(1, service_tier="priority")]
    with holding_every_slot(acme, 15):
        held = submit(holder("acme-limited"), lines)
        wait(acme, held, lambda batch: batch.status == "in_progress")
        assert wait(acme, submit(acme, lines)).request_counts.completed == 2
        assert done(acme.openai.batches.retrieve(held.id)) == 0
    assert wait(acme, held).request_counts.completed == 2


def test_files_and_batches_are_their_tenants_alone(holder):
    zenith = holder("zenith")
    ended, *_ = outcome(zenith, submit(zenith, [request(0)]))
    running = submit(zenith, [request(0, **ENDLESS)])
    files, batches = (ended.input_file_id, ended.output_file_id), (ended.id, running.id)
    for http in (holder("acme").http, holder("admin").http):
        replies = [http.get(f"/v1/files/{id}{part}") for id in files for part in ("", "/content")]
        replies += [http.delete(f"/v1/files/{id}") for id in files]
        replies += [http.get(f"/v1/batches/{id}") for id in batches]
        replies += [http.post(f"/v1/batches/{id}/cancel") for id in batches]
        replies += [
            http.get(f"/v1/files?after={files[0]}"),
            http.get(f"/v1/batches?after={ended.id}"),
        ]
        body = {"input_file_id": files[0], "endpoint": "/v1/completions"}
        replies.append(http.post("/v1/batches", json=body))
        assert {error_of(reply, 404)["code"] for reply in replies} == {"not_found"}
        listed = http.get("/v1/files").text + http.get("/v1/batches").text
        assert not [id for id in (*files, *batches) if id in listed]
    assert {each.id for each in zenith.openai.files.list()} >= set(files)
    assert wait(zenith, zenith.openai.batches.cancel(running.id)).status == "cancelled"


def test_tenants_share_no_prefix_cache(holder):
    body = {"prompt": list(range(5, 205)), "max_tokens": 1}

    def cached(name, path="/v1/completions"):
        usage = reply_of(holder(name).http.post(path, json=body))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("acme") == 0
    assert cached("acme-patient") == cached("acme", "/relay") > 150
    assert cached("admin", "/relay") == 0
    zenith = holder("zenith")
    assert (
        wait(zenith, submit(zenith, [request(0, **body)])).usage.input_tokens_details.cached_tokens
        == 0
    )
    assert cached("zenith") > 150


def test_a_tenant_with_32_clients_and_one_with_4_get_equal_tokens(holder):
    many, few = holder("acme"), holder("zenith")
    tokens, finished = [], Event()  # each reply's tenant and tokens, in order

    def ask(server, name, length):
        reply = reply_of(server.complete(max_tokens=length, ignore_eos=True))
        tokens.append(Counter({name: reply["usage"]["completion_tokens"]}))

    def one_of_many(number):
        while not finished.is_set():
            ask(many, "many", 84 + number)

    def one_of_few(_):
        for _ in range(2):
            ask(few, "few", 1200)

    with ThreadPoolExecutor(32 + 4) as clients:
        try:
            crowd = clients.map(one_of_many, range(32))
            eventually(lambda: len(tokens) >= 2 * SLOTS)
            first = len(tokens)
            list(clients.map(one_of_few, range(4)))
            served = sum(tokens[first:], Counter())
        finally:
            finished.set()
        list(crowd)
    assert 0.45 <= served["few"] / served.total() <= 0.55


def test_sighup_reloads_the_keys_unless_the_file_is_bad(shared, holder, folder):
    def reload(text):
        before = shared.log()
        (folder / "keys.toml").write_text(text)
        shared.process.send_signal(signal.SIGHUP)
        eventually(lambda: shared.log().removeprefix(before).endswith("\n"))
        (line,) = shared.log().removeprefix(before).splitlines()
        return line, [each.http.get("/v1/models").status_code for each in (old, new)]

    old, new, rotated = holder("zenith"), holder("next"), KEYS.replace("sk-zenith", "sk-next")
    line, statuses = reload(rotated.replace("= 20", '= "soon"'))
    assert ("old keys stay" in line, "entry 3" in line, statuses) == (True, True, [200, 401])
    assert reload(rotated)[1] == [401, 200]
    assert reload(KEYS)[1] == [200, 401]


def test_a_port_beyond_loopback_warns_unless_it_has_a_key():
    def warns(*flags):
        """The model is missing, so the port is bound and never listens."""
        failure = run_headway("serve", "--port=0", "--served-model-name=model", *flags)
        assert "needs exactly one model" in failure.stderr
        return "which has no key" in failure.stderr

    assert warns("--host=0.0.0.0")
    assert not warns("--host=0.0.0.0", "--api-key=sesame")
    assert not warns("--host=localhost")
