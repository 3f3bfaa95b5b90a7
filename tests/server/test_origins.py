"""Which pages may call a server, what a browser is told, and the key of Anthropic's clients."""

from contextlib import closing

import anthropic
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from headway import serve
from headway.exceptions import InvalidRequest
from headway.server.middleware.origins import CheckSites
from headway.server.sites import AllowedSites
from headway.server.transport.listener import Listener
from tests.deployments.conftest import http, port, runtime
from tests.runtime.conftest import embedded_only
from tests.server.process import run_headway, serving_all
from tests.server.wire import anthropic_error_of, error_of

__all__ = ["http", "port", "runtime"]

LISTED, APPS_OWN, OTHER = "http://localhost:3000", "https://own.example", "https://other.example"
KEY = {"x-api-key": "sesame"}
ALLOW = "access-control-allow-origin"

APP = f"""
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from headway import serve

api = FastAPI()
api.add_middleware(CORSMiddleware, allow_origins={[LISTED, APPS_OWN]}, allow_methods=["*"])

@serve.deployment
@serve.ingress(api)
class App:
    @api.get("/hello")
    def hello(self):
        return "Hello"

app = App.bind()
"""


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model):
    (folder := tmp_path_factory.mktemp("app")).joinpath("main.py").write_text(APP)
    flags = "--api-key=sesame", f'--allowed-origins=["{LISTED}/", "https://Also.example:443"]'
    flags += ("--allowed-hosts=llm.example",)
    with serving_all(tiny_model, "main:app", *flags, cwd=folder) as server:
        yield server


def preflight(server, path, origin, **others):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST", **others}
    return server.http.options(path, headers=headers)


@pytest.mark.parametrize("origin", [LISTED, "https://also.example"])
def test_a_listed_origins_preflight_needs_no_key(guarded, origin):
    wanted = "authorization, x-api-key, x-priority, x-timeout, x-stainless-os"
    reply = preflight(guarded, "/v1/messages", origin, **{"Access-Control-Request-Headers": wanted})
    assert (reply.status_code, reply.headers[ALLOW]) == (200, origin)
    assert reply.headers["access-control-allow-headers"] == wanted


def test_a_listed_origin_can_read_streams_and_errors(guarded):
    body = {"input": "Hello", "max_output_tokens": 2, "stream": True}
    for key, status in ((KEY, 200), ({}, 401)):
        reply = guarded.http.post("/v1/responses", json=body, headers={"Origin": LISTED, **key})
        assert (reply.status_code, reply.headers[ALLOW]) == (status, LISTED)
        assert "Retry-After" in reply.headers["access-control-expose-headers"]
        assert "X-Request-Id" in reply.headers["access-control-expose-headers"]
        assert reply.headers["x-request-id"]


def test_no_origin_is_allowed_unless_it_is_listed(guarded, server):
    for each, origin in ((guarded, OTHER), (server, LISTED)):
        assert ALLOW not in preflight(each, "/v1/responses", origin).headers
        assert ALLOW not in each.http.get("/v1/models", headers={"Origin": origin, **KEY}).headers


def test_an_apps_own_rules_stand_and_are_not_doubled(guarded):
    for origin in (LISTED, APPS_OWN):
        headers = guarded.http.get("/hello", headers={"Origin": origin, **KEY}).headers
        assert (headers.get_list(ALLOW), headers["vary"]) == ([origin], "Origin")
    assert preflight(guarded, "/hello", APPS_OWN, **KEY).headers[ALLOW] == APPS_OWN


def test_an_origin_with_a_path_or_no_scheme_is_refused():
    for origin in ("localhost:3000", f"{LISTED},{LISTED}/chat"):
        failure = run_headway("serve", f"--allowed-origins={origin}")
        assert (failure.returncode, "--allowed-origins takes" in failure.stderr) == (1, True)


def test_anthropics_client_sends_the_key(guarded):
    ask = {"model": "", "messages": [{"role": "user", "content": "Hello"}]}
    with anthropic.Anthropic(base_url=guarded.url, api_key="sesame") as client:
        assert client.messages.count_tokens(**ask).input_tokens > 0
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
            client.with_options(api_key="sesam").messages.count_tokens(**ask)


def test_a_keyless_server_refuses_a_foreign_page_and_a_foreign_host(server):
    body, page = '{"prompt": "Hi", "max_tokens": 1}', {"Content-Type": "text/plain"}

    def post(path, origin):
        return server.http.post(path, content=body, headers=page | {"Origin": origin})

    assert error_of(post("/v1/completions", OTHER), 403)["code"] == "origin_not_allowed"
    assert "--allowed-origins" in anthropic_error_of(post("/v1/messages", OTHER), 403)["message"]
    assert post("/v1/completions", server.url).status_code == 200
    error = error_of(server.http.get("/v1/files", headers={"Host": "other.example:8000"}), 403)
    assert (error["code"], "'other.example'" in error["message"]) == ("host_not_allowed", True)


def test_the_flag_names_hosts(guarded):
    for host, status in (("llm.example", 200), ("other.example", 403)):
        assert guarded.http.get("/v1/files", headers={"Host": host, **KEY}).status_code == status


def status_of(headers, origins=None, hosts=None, address="127.0.0.1", has_keys=False):
    with closing(Listener(address, 0)) as listener:
        app = CheckSites(
            Response(), listener, AllowedSites.parse(origins, hosts), has_keys=has_keys
        )
    return TestClient(app, "http://localhost:8000").get("/", headers=headers).status_code


IMAGE = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        *(
            ({"Host": host}, {})
            for host in ("[::1]:8000", "LOCALHOST.", "a.localhost:1", "10.0.0.7")
        ),
        ({"Host": "host.docker.internal:8000"}, {}),
        ({"Origin": "http://localhost:8000"}, {}),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, {}),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, {}),
        ({"Origin": LISTED}, {"origins": [LISTED]}),
        ({"Origin": "null"}, {"origins": "*"}),
        (IMAGE | {"Referer": f"{LISTED}/page"}, {"origins": [LISTED]}),
        ({"Host": "a.b.example:81"}, {"hosts": "c.example, *.B.example:80"}),
        ({"Host": "box", "Origin": "http://box:81"}, {"hosts": ["box"]}),
        ({"Origin": "http://box:81"}, {"hosts": ["box"]}),
        ({"Host": "other.example"}, {"hosts": ["*"]}),
        ({"Host": "other.example", "Origin": OTHER + ":1"}, {"has_keys": True}),
        ({"Host": "other.example", "Origin": OTHER + ":1"}, {"address": "0.0.0.0"}),
    ],
)
def test_own_and_named_sites_are_answered(headers, settings):
    assert status_of(headers, **settings) == 200


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        *(({"Origin": origin}, {}) for origin in (LISTED, "null", "", "http://127.0.0.1:3000")),
        *(({"Host": f"{name}.other.example"}, {}) for name in ("localhost", "127.0.0.1")),
        ([("Host", "localhost"), ("Host", "other.example")], {}),
        ({"Host": "other.example", "Origin": OTHER, "Sec-Fetch-Site": "same-origin"}, {}),
        ({"Origin": OTHER, "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, {}),
        (IMAGE, {}),
        (IMAGE | {"Referer": f"{OTHER}/"}, {"origins": [LISTED]}),
        ({"Host": "other.example"}, {"origins": ["*"]}),
        ({"Origin": OTHER}, {"hosts": ["*"]}),
        ({"Host": "box:8000", "Origin": "http://box:3000"}, {"hosts": ["box"]}),
        ({"Host": "notb.example"}, {"hosts": ["*.b.example"]}),
        ({"Origin": OTHER}, {"address": "0.0.0.0", "hosts": ["box"]}),
    ],
)
def test_other_sites_are_refused(headers, settings):
    assert status_of(headers, **settings) == 403


@pytest.mark.parametrize("hosts", [["https://box"], ["box/path"], ["b*x"], [1], 7])
def test_what_is_not_a_host_name_is_refused(hosts):
    with pytest.raises(InvalidRequest, match="allowed_hosts"):
        AllowedSites.parse(None, hosts)


@embedded_only
def test_serve_runs_port_has_the_same_guard_and_keeps_its_lists(runtime, port, http):
    def statuses():
        tries = {}, {"Origin": LISTED}, {"Host": "box"}
        return [http.post("/", json=1, headers=each).status_code for each in tries]

    app = serve.deployment(lambda body: body, name="echo").bind()
    serve.run(app, port=port)
    assert statuses() == [200, 403, 403]
    serve.run(app, port=port, allowed_origins=[LISTED])
    serve.run(app, port=port, allowed_hosts=["box"])
    assert statuses() == [200, 200, 200]
    assert http.post("/", json=1, headers={"Origin": LISTED}).headers[ALLOW] == LISTED
    serve.run(app, port=port, allowed_origins=[])
    assert statuses() == [200, 403, 200]
    with pytest.raises(InvalidRequest, match="give port too"):
        serve.run(app, allowed_hosts=["box"])
