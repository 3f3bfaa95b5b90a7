"""`suffix` on completions, and llama.cpp's /infill."""

import json

import httpx
import pytest
from starlette.requests import Request

from headway import serve
from tests.deployments.conftest import port, runtime
from tests.jobs.batches import outcome, request, submit
from tests.manual import URL, examples
from tests.runtime.conftest import embedded_only
from tests.server.process import PATIENCE, serving, serving_all
from tests.server.wire import error_of, events_of, legacy_completions, reply_of
from tests.tiny import NUM_TOKENS

__all__ = ["port", "runtime"]

PREFIX, SUFFIX, MIDDLE, REPOSITORY, SEPARATOR = range(NUM_TOKENS, NUM_TOKENS + 5)
ASK = {"input_prefix": "the tide\n", "input_suffix": " a day", "n_predict": 8, "seed": 1}
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def coder(tiny_coder):
    with serving(tiny_coder, "--device=cpu") as server:
        yield server


def tokens(server, text):
    return reply_of(server.http.post("/tokenize", json={"prompt": text}))["tokens"]


def texts(response):
    return [choice["text"] for choice in reply_of(response)["choices"]]


def infill(server, **fields):
    return server.http.post("/infill", json=ASK | fields)


def chunks_of(response):
    """This API's streams have no [DONE], which is not JSON."""
    assert response.status_code == 200, response.text
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


def test_a_suffix_puts_each_prompt_between_the_models_tokens(coder):
    prompts, after = ["the tide", ""], tokens(coder, " a day")
    by_hand = [[PREFIX, *tokens(coder, each), SUFFIX, *after, MIDDLE] for each in prompts]
    ask = {"prompt": prompts, "suffix": " a day", "n": 2, "seed": 0, "ignore_eos": True}
    expected = texts(coder.complete(**ask | {"prompt": by_hand, "suffix": None}))

    assert texts(coder.complete(**ask)) == expected
    assert texts(coder.complete(**ask | {"prompt": tokens(coder, "the tide")})) == expected[:2]
    assert texts(coder.complete(**ask, echo=True))[0] == "the tide" + expected[0]
    choices = [chunk["choices"][0] for chunk in events_of(coder.complete(**ask, stream=True))]
    assert "".join(each["text"] for each in choices if each["index"] == 3) == expected[3]


@legacy_completions
def test_the_manuals_example_runs(coder):
    swaps = {URL: coder.url, "ibm-granite/granite-4.0-350m": "model"}
    exec(examples("docs/guide/code-completion.md", swaps), made := {})
    made["client"].close()
    assert made["reply"].usage.completion_tokens > 0


def test_an_empty_suffix_is_a_plain_completion(coder):
    assert texts(coder.complete(suffix="", seed=0)) == texts(coder.complete(seed=0))


@pytest.mark.parametrize("token", [PREFIX, SEPARATOR])
def test_a_fim_token_ends_the_reply(coder, token):
    (choice,) = reply_of(coder.complete(suffix=".", logit_bias={token: 100}))["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    reply = reply_of(infill(coder, logit_bias=[[token, 100]]))
    assert (reply["content"], reply["stop_type"]) == ("", "eos")


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"suffix": "Z" * 3000}, "prompt", "context_length_exceeded"),
        ({"suffix": "Z" * 10**6}, "suffix", "context_length_exceeded"),
        ({"suffix": "Z" * 1000, "prompt": ["a"] * 1000}, "suffix", None),
        ({"suffix": ".", "echo": True, "logprobs": 1}, "suffix", None),
    ],
    ids=["long", "huge", "multiplied", "scored"],
)
def test_a_suffix_that_cannot_be_used_is_refused(coder, fields, param, code):
    error = error_of(coder.complete(**fields), 400)
    assert (error["param"], error["code"]) == (param, code)


def test_infill_continues_the_repositorys_prompt(coder):
    extra = [{"filename": "a.py", "text": "boats"}]
    reply = reply_of(infill(coder, prompt="comes", input_extra=extra, **GREEDY))
    assert reply["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nboats<|file_sep|>filename\n"
        "<|fim_prefix|>the tide\ncomes<|fim_suffix|> a day<|fim_middle|>"
    )
    assert [reply["content"]] == texts(
        coder.complete(prompt=reply["prompt"], max_tokens=8, **GREEDY)
    )
    assert (reply["stop_type"], reply["tokens_predicted"], reply["truncated"]) == (
        "limit",
        8,
        False,
    )
    stop = reply["content"][3:5]
    stopped = reply_of(infill(coder, prompt="comes", input_extra=extra, stop=[stop], **GREEDY))
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", stop)


def test_an_editor_warms_the_cache_and_picks_its_fields(coder):
    extra = [{"text": "Urgent requests never wait. " * 30}]
    empty = {"input_prefix": "", "input_suffix": "", "input_extra": extra, "samplers": []}
    assert reply_of(infill(coder, **empty, n_predict=0, response_fields=[""])) == {}

    names = ["content", "tokens_cached", "tokens_evaluated", "timings/prompt_n", "timings/none"]
    samplers = ["top_k", "top_p", "infill"]
    reply = reply_of(infill(coder, input_extra=extra, response_fields=names, samplers=samplers))
    assert list(reply) == names[:-1]
    assert reply["timings/prompt_n"] == reply["tokens_evaluated"] - reply["tokens_cached"] < 48


def test_a_file_of_any_size_gets_an_answer(coder):
    huge = "Z" * 10**6
    sizes = {"input_prefix": huge, "input_suffix": huge, "input_extra": [{"text": huge}]}
    reply = reply_of(infill(coder, **sizes, n_predict=-1, ignore_eos=True))
    assert reply["truncated"]
    assert 2048 - reply["tokens_evaluated"] == reply["tokens_predicted"] >= 256


@pytest.mark.parametrize(
    ("fields", "content"),
    [({}, "a\n  b\n c\n"), ({"n_indent": 2}, "a\n  b\n "), ({"t_max_predict_ms": 1e-9}, "a\n")],
)
def test_a_suggestion_ends_at_a_line(coder, fields, content):
    reply = reply_of(infill(coder, grammar=r'root ::= "a\n  b\n c\n"', n_predict=20, **fields))
    assert (reply["content"], reply["stop_type"]) == (content, "limit" if fields else "eos")


def test_several_completions_are_alike_whole_streamed_and_through_an_upstream(coder):
    whole = reply_of(infill(coder, n_cmpl=2, return_tokens=True))
    assert [each["index"] for each in whole] == [0, 1]
    assert whole[0]["tokens"] != whole[1]["tokens"]
    with serving_all(f"--upstream={coder.url}/v1") as front:
        passed = reply_of(infill(front, n_cmpl=2))
        streams = [
            chunks_of(infill(server, n_cmpl=2, stream=True, response_fields=fields))
            for server, fields in [(coder, []), (front, ["content"])]
        ]
    for index, expected in enumerate(whole):
        assert passed[index]["content"] == expected["content"]
        for stream in streams:
            own = [chunk for chunk in stream if chunk["index"] == index]
            assert "".join(chunk["content"] for chunk in own) == expected["content"]
            assert [chunk["stop"] for chunk in own] == [False] * len(expected["tokens"]) + [True]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"input_suffix": None}, "input_suffix is required"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0].text is required"),
        ({"n_cmpl": 0}, "n_cmpl must be"),
        ({"n_cmpl": 17}, "n_cmpl must be"),
        ({"repeat_penalty": -1}, "repeat_penalty must be"),
        ({"mirostat": 2}, "mirostat is not supported"),
    ],
)
def test_a_bad_infill_is_refused_in_llama_cpps_format(coder, fields, says):
    error = error_of(infill(coder, **fields), 400)
    assert (error["code"], error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(says)


def test_a_model_without_fim_tokens_says_so(server):
    assert "no tokens for filling in the middle" in error_of(infill(server), 400)["message"]


def test_a_job_counts_its_tokens(coder):
    lines = [request(0, "/infill", **ASK, n_cmpl=2, ignore_eos=True)]
    batch, (line,), _ = outcome(coder, submit(coder, lines, "/infill"))
    prompt_tokens = line["response"]["body"][0]["tokens_evaluated"]
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (prompt_tokens, 2 * 8)


@embedded_only
def test_an_app_that_answers_the_path_keeps_it(runtime, port, tiny_coder):
    def plain(body):
        return ["the app"]

    def whole(request: Request):
        return ["the app"]

    def answer_beside(function, prefix):
        serve.run(serve.deployment(function).bind(), name="app", route_prefix=prefix)
        return reply_of(httpx.post(f"http://127.0.0.1:{port}/infill", json=ASK, timeout=PATIENCE))

    serve.run(serve.model(tiny_coder, device="cpu"), port=port, route_prefix="/model")
    assert "content" in answer_beside(plain, "/")
    assert answer_beside(plain, "/infill") == ["the app"]
    assert answer_beside(whole, "/") == ["the app"]
