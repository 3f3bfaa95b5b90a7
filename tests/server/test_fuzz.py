"""Requests drawn from the server's own OpenAPI document. None may make it fail or hang."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from headway.protocols.routes import METHODS
from tests.server.process import PATIENCE, serving_all

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
VALID = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/infill": {"input_prefix": "the", "input_suffix": "tide", "n_predict": 4},
    "/v1/embeddings": {"input": "the tide"},
    "/v1/rerank": {"query": "the tide", "documents": ["comes in", "twice a day"]},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5, 6]},
}

fuzzing = settings(
    max_examples=15, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


@pytest.fixture(scope="module")
def server(tiny_coder, tiny_embedder, tiny_reranker):
    with serving_all(tiny_coder, tiny_embedder, tiny_reranker, "--device=cpu") as server:
        yield server
        assert server.http.get("/health").status_code == 200


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def cases(operation):
    """Requests that fit the document, and requests that break it."""
    return st.one_of([operation.as_strategy(mode) for mode in GenerationMode])


def post(server, path, body):
    """Returns whether the body was answered. A stream reports its failure in an event."""
    response = server.http.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), (body, response.text)
    assert '"server_error"' not in response.text, (body, response.text)
    assert '"api_error"' not in response.text, (body, response.text)
    return response.status_code == 200


def test_no_route_fails_on_any_request(api):
    for operation in api.get_all_operations():

        @fuzzing
        @given(cases(operation.ok()))
        def call(case):
            response = case.call(timeout=PATIENCE)
            # 504 is the right answer to a short X-Timeout.
            assert response.status_code < 500 or response.status_code == 504, response.text

        call()


@pytest.mark.parametrize("path", METHODS)
def test_no_field_fails_a_request_that_is_otherwise_valid(server, api, path):
    """A wholly random body is refused for its first fault, so its fields also go one at a time."""
    answered = []

    @fuzzing
    @given(cases(api[path]["POST"]).filter(lambda case: isinstance(case.body, dict)))
    def call(case):
        body = VALID[path]
        for name, value in case.body.items():
            answered.append(post(server, path, body | {name: value}))
            if answered[-1]:
                body = body | {name: value}

    call()
    assert sum(answered) > len(answered) / 4


def schemas_of(inner):
    names = st.sampled_from(["a", "b", "é", ""])
    numbers = st.integers(-3, 5) | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    types = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
    keywords = {
        ("type",): types | st.lists(types, max_size=2),
        ("properties", "patternProperties", "$defs"): st.dictionaries(names, inner, max_size=2),
        ("items", "additionalProperties", "not"): inner,
        ("anyOf", "oneOf", "allOf", "prefixItems"): st.lists(inner, max_size=2),
        ("required", "enum"): st.lists(names, max_size=2),
        ("minimum", "exclusiveMaximum", "multipleOf", "const"): numbers,
        ("minItems", "maxItems", "minLength", "maxLength", "minProperties"): numbers,
        ("$ref",): st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/anyOf/0", "#/%"]),
        ("pattern",): st.sampled_from(["^a+$", "(", "", "a{3,2}", "(?=a)"]),
        ("format",): st.sampled_from(["date", "uuid", "unknown"]),
    }
    pairs = [st.tuples(st.sampled_from(keys), values) for keys, values in keywords.items()]
    return st.lists(st.one_of(pairs), min_size=1, max_size=3).map(dict)


def test_no_schema_fails_a_request(server):
    """To the document a schema is any object, and a random one has no keywords."""
    ended = []

    @settings(fuzzing, max_examples=fuzzing.max_examples * 4)
    @given(schemas_of(st.recursive(st.booleans(), schemas_of, max_leaves=4)), st.booleans())
    def call(schema, strict):
        function = {"name": "f", "parameters": schema, "strict": strict}
        tools = {"tools": [{"function": function}], "tool_choice": "required"}
        post(server, "/v1/chat/completions", CHAT | tools | {"max_tokens": 40})
        response = server.chat(guided_json=schema, max_tokens=40, seed=0)
        assert response.status_code in (200, 400), response.text
        for choice in response.json().get("choices", ()):
            if choice["finish_reason"] == "stop":
                ended.append(json.loads(choice["message"]["content"]))

    call()
    assert ended
