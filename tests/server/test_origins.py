"""What a browser is told, and the key as Anthropic's clients send it."""

import anthropic
import pytest

from tests.server.process import run_headway, serving_all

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
