import re

import openai
import pytest
from openai.types import Model

from tests.server.process import serving
from tests.server.wire import anthropic_error_of, error_of, reply_of, strictly


def test_the_model_is_listed_with_its_context_length(server):
    (card,) = reply_of(server.http.get("/v1/models"))["data"]
    assert (card.pop("max_model_len"), card.pop("kind")) == (2048, "language model")
    assert strictly(Model, card).id == "model"


def test_a_model_whose_name_has_a_slash_can_be_retrieved(tiny_model):
    with serving(tiny_model, "--served-model-name=acme/tiny") as server:
        assert server.openai.models.retrieve("acme/tiny").id == "acme/tiny"
        with pytest.raises(openai.NotFoundError):
            server.openai.models.retrieve("acme/huge")


@pytest.mark.parametrize(
    "text", ["", "Café 日本語 🌊", "Longer than the context. " * 8000], ids=len
)
def test_detokenize_undoes_tokenize(server, text):
    reply = reply_of(server.http.post("/tokenize", json={"model": "model", "prompt": text}))
    back = reply_of(server.http.post("/detokenize", json={"tokens": reply["tokens"]}))

    assert back == {"prompt": text}
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 2048)


def test_tokenize_applies_the_chat_template(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "return_token_strs": True}
    reply = reply_of(server.http.post("/tokenize", json={**body, "add_generation_prompt": False}))
    assert "".join(reply["token_strs"]) == "<|im_start|>user\nHi<|im_end|>\n"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "é" * 600_000}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [{"role": "user", "content": "b"}]}, "prompt"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/detokenize", {"tokens": [1, "2"]}, "tokens[1]"),
    ],
)
def test_the_token_routes_refuse_bad_bodies(server, path, body, param):
    assert error_of(server.http.post(path, json=body), 400)["param"] == param


def test_the_openapi_document_has_the_real_body_schemas(server):
    response = server.http.get("/openapi.json")
    schemas = reply_of(response)["components"]["schemas"]

    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) == schemas.keys()
    assert schemas["ChatBody"]["required"] == ["messages"]
    assert {"prompt", "echo", "top_k", "priority"} <= schemas["CompletionBody"]["properties"].keys()


def test_a_key_guards_every_route_but_health(tiny_model):
    with serving(tiny_model, "--api-key=sesame") as server:
        right = {"Authorization": "Bearer sesame"}
        paths = reply_of(server.http.get("/openapi.json", headers=right))["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
        routes += [("get", "/openapi.json"), ("get", "/health/"), ("get", "/nothing")]
        wrong = [b"", b"Bearer", b"Bearer sesam", b"Basic sesame", "Bearer sésame".encode()]

        for method, path in routes:
            for value in wrong:
                response = server.http.request(method, path, headers={"Authorization": value})
                if path.startswith("/v1/messages"):
                    assert anthropic_error_of(response, 401)["type"] == "authentication_error"
                else:
                    assert error_of(response, 401)["code"] == "invalid_api_key"
            assert server.http.request(method, path, headers=right).status_code != 401
        assert reply_of(server.http.get("/health")) == {"status": "ok"}
        assert "sesame" not in server.ready_message
