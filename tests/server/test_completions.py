from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion

from tests.server.process import serving
from tests.server.wire import events_of, legacy_completions, reply_of, strictly
from tests.tiny import BOS, NUM_TOKENS, write_checkpoint

SAMPLED = {"seed": 3, "temperature": 1.5, "max_tokens": 24, "ignore_eos": True}


def choice_of(response):
    (choice,) = reply_of(response)["choices"]
    return choice


def texts(response):
    return [choice["text"] for choice in reply_of(response)["choices"]]


def ids_of(server, prompt, **fields):
    return reply_of(server.http.post("/tokenize", json={"prompt": prompt, **fields}))["tokens"]


def test_a_reply_has_exactly_openais_shape(server):
    reply = strictly(Completion, reply_of(server.complete(logprobs=2, ignore_eos=True)))
    (choice,) = reply.choices

    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 16)
    assert len(choice.logprobs.tokens) == len(choice.logprobs.top_logprobs) == 16


@legacy_completions
def test_the_official_client_streams_the_same_text(server):
    ask = {"model": "model", "prompt": "Hello", "seed": 5, "max_tokens": 40}
    whole = server.openai.completions.create(**ask)
    chunks = server.openai.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


def test_prompts_may_be_text_or_ids_and_one_or_many(server):
    prompts = ["The tide", "Once upon a time"]
    ids = [ids_of(server, prompt) for prompt in prompts]
    alone = [choice_of(server.complete(**SAMPLED, prompt=prompt))["text"] for prompt in prompts]

    assert texts(server.complete(**SAMPLED, prompt=ids[0])) == alone[:1]
    assert texts(server.complete(**SAMPLED, prompt=prompts)) == alone
    assert texts(server.complete(**SAMPLED, prompt=ids)) == alone


def test_choices_go_by_prompt_then_by_n_and_a_prompt_counts_once(server):
    reply = reply_of(server.complete(**SAMPLED, prompt=["A", "BB"], n=2, echo=True))
    choices = reply["choices"]

    assert [(choice["index"], choice["text"][0]) for choice in choices] == list(enumerate("AABB"))
    assert len({choice["text"] for choice in choices}) == 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4 * 24)


def test_echo_with_no_new_tokens_scores_the_prompt(server):
    prompt = "Café, naïve 🌊 tide"
    reply = reply_of(server.complete(prompt=prompt, echo=True, max_tokens=0, logprobs=1))
    (choice,) = reply["choices"]
    logprobs = choice["logprobs"]

    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert reply["usage"]["completion_tokens"] == 0
    assert {len(column) for column in logprobs.values()} == {len(ids_of(server, prompt))}
    rows = zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    )
    assert next(rows)[1:] == (None, None)
    assert all(top[token] == logprob < 0 for token, logprob, top in rows)


def test_a_prompts_logprobs_are_those_it_was_generated_with_also_on_a_cache_hit(server):
    prompt = list(range(100, 170))
    forced = {"logit_bias": {"200": 100}, "max_tokens": 5, "logprobs": 0}
    generated = choice_of(server.complete(prompt=prompt, **forced))["logprobs"]
    scoring = {"prompt": prompt + [200] * 5, "echo": True, "max_tokens": 0, "logprobs": 0}
    first, second = (choice_of(server.complete(**scoring))["logprobs"] for _ in range(2))

    assert first == second
    assert first["token_logprobs"][70:] == pytest.approx(generated["token_logprobs"], abs=1e-4)


def test_a_stream_adds_up_to_the_whole_reply_with_echo_and_logprobs(server):
    ask = {**SAMPLED, "echo": True, "logprobs": 2}
    whole = choice_of(server.complete(**ask))
    parts = [event["choices"][0] for event in events_of(server.complete(**ask, stream=True))]

    assert "".join(part["text"] for part in parts) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][name]] == column


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 0, "echo": True, "logprobs": 20, "prompt": [5]},
        {"max_tokens": 2.0},
        {"temperature": 1e-45},
        {"temperature": 5e-324},
        {"top_p": 1e-30},
        {"top_k": -1},
        {"top_k": 10**6},
        {"min_p": 1},
        {"seed": -(2**63)},
        {"stop": ""},
        {"logprobs": False},
        {"prompt": "\x00"},
        {"prompt": [5] * 2047, "max_tokens": 1},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_edge_values_get_a_proper_reply(server, fields):
    choice = choice_of(server.complete(**{"logprobs": 1, **fields}))
    assert choice["finish_reason"] in ("stop", "length")


@pytest.mark.parametrize(
    "field",
    [
        {"seed": 4},
        {"temperature": 0.2},
        {"top_k": 1},
        {"top_p": 0.1},
        {"min_p": 0.9},
        {"repetition_penalty": 2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {"50": 100}},
        {"stop_token_ids": list(range(200))},
    ],
    ids=lambda field: next(iter(field)),
)
def test_each_sampling_field_reaches_the_engine(server, field):
    ask = {**SAMPLED, "max_tokens": 64}
    assert texts(server.complete(**ask | field)) != texts(server.complete(**ask))


def test_an_id_that_the_tokenizer_lacks_is_never_drawn(server):
    # The bias leaves only the model's padding ids likely, and their text would be empty.
    ask = {"temperature": 2, "max_tokens": 300, "logprobs": 0, "seed": 0, "ignore_eos": True}
    bias = dict.fromkeys(range(NUM_TOKENS), -100)
    assert all(choice_of(server.complete(**ask, logit_bias=bias))["logprobs"]["tokens"])


def test_a_seed_holds_beside_other_clients_and_their_bad_requests(server):
    asks = [{**SAMPLED, "prompt": f"Client {i}", "seed": i, "priority": i % 3} for i in range(24)]
    alone = [texts(server.complete(**ask)) for ask in asks]

    def streamed(ask):
        assert server.complete(prompt=[10**6]).status_code == 400
        events = events_of(server.complete(**ask, stream=True))
        return ["".join(event["choices"][0]["text"] for event in events)]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(streamed, asks)) == alone


def test_bos_is_added_once_and_moves_no_offset(tmp_path):
    with serving(write_checkpoint(tmp_path, tokenizer="sentencepiece")) as server:
        messages = [{"role": "user", "content": "Hello"}]
        chat = reply_of(server.http.post("/tokenize", json={"messages": messages}))["tokens"]
        prompt = "The tide comes in"
        ask = {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 0}
        echo = choice_of(server.complete(**ask))["logprobs"]
        bare = choice_of(server.complete(**ask, add_special_tokens=False))["logprobs"]

    assert chat.count(BOS) == 1
    assert echo["tokens"] == ["<s>", *bare["tokens"]]
    assert echo["text_offset"][:2] == [0, 0]
    for token, offset in zip(echo["tokens"][2:], echo["text_offset"][2:], strict=True):
        assert prompt.startswith(token, offset)
