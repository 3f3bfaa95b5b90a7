import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from headway.exceptions import InvalidRequest
from headway.protocols.openai.chat import ChatBody
from headway.protocols.openai.completions import CompletionBody
from headway.protocols.parsing import parse_body

MINIMAL = {
    ChatBody: {"messages": [{"role": "user", "content": "Hello"}]},
    CompletionBody: {"prompt": "Hello"},
}
OFFICIAL_FIELDS = {
    ChatBody: chat_create_params.CompletionCreateParamsStreaming.__annotations__.keys(),
    CompletionBody: completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys(),
}
CHANGE_NO_RESULT = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
}

each_body = pytest.mark.parametrize("body_type", MINIMAL)


def parse(body_type, **fields):
    return parse_body(body_type, {**fields, **MINIMAL[body_type]})


@each_body
def test_no_field_of_the_official_client_is_ignored_by_oversight(body_type):
    decided = body_type.model_fields.keys() | body_type.unsupported.keys() | CHANGE_NO_RESULT
    assert OFFICIAL_FIELDS[body_type] - decided == set()


@each_body
def test_nulls_and_unknown_fields_change_nothing(body_type):
    nulls = dict.fromkeys([*OFFICIAL_FIELDS[body_type], *body_type.model_fields])
    assert parse(body_type, **nulls, made_up={"by": "a client"}) == parse(body_type)


@each_body
def test_an_unsupported_field_is_accepted_when_it_asks_for_nothing(body_type):
    for field, neutral in body_type.unsupported.items():
        for value in (None, [], *neutral):
            assert parse(body_type, **{field: value}) == parse(body_type)


@each_body
def test_an_empty_list_is_accepted_for_an_object(body_type):
    # PHP and Lua cannot tell an empty object from an empty list.
    assert parse(body_type, logit_bias=[], stream_options=[], stop=[]) == parse(body_type)


@pytest.mark.parametrize(
    ("body_type", "field", "value"),
    [
        (ChatBody, "functions", [{"name": "f"}]),
        (ChatBody, "web_search_options", {}),
        (ChatBody, "store", True),
        (ChatBody, "modalities", ["text", "audio"]),
        (ChatBody, "chat_template", "{{ messages }}"),
        (ChatBody, "structural_tag", "{}"),
        (CompletionBody, "best_of", 2),
        (CompletionBody, "min_tokens", 1),
        (CompletionBody, "prompt_logprobs", 0),
        (CompletionBody, "skip_special_tokens", False),
    ],
)
def test_an_unsupported_field_is_refused_by_name(body_type, field, value):
    with pytest.raises(InvalidRequest, match=f"^{field} is not supported") as raised:
        parse(body_type, **{field: value})
    assert raised.value.field == field


def test_best_of_may_equal_n():
    assert parse(CompletionBody, n=3, best_of=3).n == 3


def test_a_refusal_does_not_repeat_a_huge_value():
    with pytest.raises(InvalidRequest) as raised:
        parse(CompletionBody, seed=["x" * 10_000] * 10_000)
    assert len(str(raised.value)) < 300
