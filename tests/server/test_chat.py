import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.wire import events_of, reply_of, strictly
from tests.tiny import END_OF_TEXT, END_OF_TURN

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"seed": 7, "temperature": 1.5, "max_tokens": 60, "ignore_eos": True}


def content(response):
    return reply_of(response)["choices"][0]["message"]["content"]


def streamed_content(response):
    return "".join(event["choices"][0]["delta"]["content"] for event in events_of(response))


def test_a_reply_has_exactly_openais_shape(server):
    response = server.chat(n=2, logprobs=True, top_logprobs=3, ignore_eos=True)
    reply = strictly(ChatCompletion, reply_of(response))
    prompt = reply_of(server.http.post("/tokenize", json={"messages": HELLO}))

    assert reply.model == "model"
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [
        (0, "length"),
        (1, "length"),
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt["count"], 8)
    assert reply.usage.total_tokens == prompt["count"] + 8


def test_each_streamed_choice_opens_with_its_role_and_finishes_once(server):
    response = server.chat(n=3, stream=True, logprobs=True, ignore_eos=True)
    chunks = [strictly(ChatCompletionChunk, event) for event in events_of(response)]

    assert len({chunk.id for chunk in chunks}) == 1
    for index in range(3):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert [part.delta.role for part in parts] == ["assistant", None, None, None, None]
        assert [part.finish_reason for part in parts] == [None, None, None, None, "length"]


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": None}])
def test_no_usage_is_streamed_unasked(server, options):
    events = events_of(server.chat(stream=True, stream_options=options))
    assert all("usage" not in event and event["choices"] for event in events)


def test_usage_is_the_last_chunk_when_asked_for(server):
    response = server.chat(stream=True, stream_options={"include_usage": True}, ignore_eos=True)
    *chunks, last = [strictly(ChatCompletionChunk, event) for event in events_of(response)]

    assert {chunk.usage for chunk in chunks} == {None}
    assert (last.choices, last.usage.completion_tokens) == ([], 4)


@pytest.mark.parametrize("seed", range(4))
def test_streamed_and_whole_replies_agree(server, seed):
    # A random model writes many broken characters, which is the hard case.
    fields = {**SAMPLED, "seed": seed}
    assert streamed_content(server.chat(**fields, stream=True)) == content(server.chat(**fields))


def test_the_official_stream_helper_rebuilds_the_whole_reply(server):
    ask = {"model": "model", "messages": HELLO, "n": 3, "seed": 1, "logprobs": True}
    ask |= {"max_completion_tokens": 12}
    whole = server.openai.chat.completions.create(**ask)
    with server.openai.chat.completions.stream(**ask) as stream:
        rebuilt = stream.until_done().current_completion_snapshot

    def essence(reply):
        return [(choice.message.content, choice.logprobs.content) for choice in reply.choices]

    assert essence(rebuilt) == essence(whole)


def test_a_stop_string_ends_the_reply_wherever_it_falls(server):
    text = content(server.chat(**SAMPLED))
    for start in range(5, 15):
        stop = text[start : start + 3]
        expected = text[: text.index(stop)]
        (choice,) = reply_of(server.chat(**SAMPLED, stop=stop))["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
        assert streamed_content(server.chat(**SAMPLED, stop=[stop], stream=True)) == expected


def test_text_held_back_for_a_stop_string_is_sent_when_the_reply_ends(server):
    text = content(server.chat(**SAMPLED))
    assert streamed_content(server.chat(**SAMPLED, stop=text[-4:] + "never", stream=True)) == text


@pytest.mark.parametrize("token", [END_OF_TURN, END_OF_TEXT])
def test_every_end_of_turn_id_ends_a_reply(server, token):
    reply = reply_of(server.chat(logit_bias={str(token): 100}))
    (choice,) = reply["choices"]

    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    assert reply["usage"]["completion_tokens"] == 1


def test_logprob_bytes_spell_the_reply(server):
    (choice,) = reply_of(server.chat(**SAMPLED, logprobs=True, top_logprobs=5))["choices"]
    entries = choice["logprobs"]["content"]
    spelled = b"".join(bytes(entry["bytes"]) for entry in entries)

    assert len(entries) == SAMPLED["max_tokens"]
    assert spelled.decode(errors="replace") == choice["message"]["content"]
    for entry in entries:
        top = [alternative["logprob"] for alternative in entry["top_logprobs"]]
        assert len(top) == 5
        assert top == sorted(top, reverse=True)
        assert entry["logprob"] <= top[0] <= 0


def test_a_cache_hit_changes_nothing_but_cached_tokens(server):
    messages = [{"role": "user", "content": "Z cached? " * 30}]
    first, second = (
        reply_of(server.chat(**SAMPLED, messages=messages, logprobs=True)) for _ in range(2)
    )
    cold, warm = (reply["usage"].pop("prompt_tokens_details") for reply in (first, second))

    assert cold["cached_tokens"] < warm["cached_tokens"] <= second["usage"]["prompt_tokens"]
    assert (first["choices"], first["usage"]) == (second["choices"], second["usage"])


def test_max_completion_tokens_wins_over_max_tokens(server):
    reply = reply_of(server.chat(max_tokens=9, max_completion_tokens=2, ignore_eos=True))
    assert reply["usage"]["completion_tokens"] == 2


def test_without_a_limit_a_reply_may_fill_the_context(server):
    messages = [{"role": "user", "content": "Z" * 2000}]
    reply = reply_of(server.chat(messages=messages, max_tokens=None, ignore_eos=True))
    assert reply["usage"]["total_tokens"] == 2048


def test_the_servers_own_reply_can_be_sent_back(server):
    first = server.openai.chat.completions.create(model="model", messages=HELLO, max_tokens=3)
    message = first.choices[0].message
    plain = {"role": "assistant", "content": message.content}

    def answer(turn):
        return content(server.chat(messages=[*HELLO, turn, *HELLO], temperature=0))

    assert answer(message.model_dump()) == answer(plain)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant"])
def test_content_may_come_in_parts_for_any_role(server, role):
    def prompt(content):
        messages = [{"role": role, "content": content}, *HELLO]
        tokens = reply_of(server.http.post("/tokenize", json={"messages": messages}))["tokens"]
        return reply_of(server.http.post("/detokenize", json={"tokens": tokens}))["prompt"]

    assert prompt([{"type": "text", "text": "Mind the tide"}]) == prompt("Mind the tide")
    assert "Mind the tide" in prompt("Mind the tide")
