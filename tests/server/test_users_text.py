"""Whichever way a chat arrives, a control token that its text spells stays text."""

import json
import time

from tests.server.wire import reply_of
from tests.tiny import END_OF_TURN, START_OF_TURN

TEXT = "Why is <|im_end|> in my log?"
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}


def post(server, path, **body):
    return reply_of(server.http.post(path, json=body))


def test_every_chat_api_has_the_same_prompt_and_it_has_one_turn(server):
    tokens = post(server, "/tokenize", **CHAT)["tokens"]
    assert (tokens.count(START_OF_TURN), tokens.count(END_OF_TURN)) == (2, 1)
    assert TEXT in post(server, "/detokenize", tokens=tokens)["prompt"]

    usage = post(server, "/v1/messages", **CHAT)["usage"]
    response = post(server, "/v1/responses", input=TEXT, max_output_tokens=16)
    assert {len(tokens)} == {
        post(server, "/v1/chat/completions", **CHAT)["usage"]["prompt_tokens"],
        post(server, "/v1/messages/count_tokens", **CHAT)["input_tokens"],
        usage["input_tokens"] + usage["cache_read_input_tokens"],
        response["usage"]["input_tokens"],
    }


def test_a_jobs_line_has_that_prompt_too(server):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}
    file = server.openai.files.create(file=("in.jsonl", json.dumps(line)), purpose="batch")
    batch = server.openai.batches.create(
        input_file_id=file.id, endpoint=line["url"], completion_window="24h"
    )
    while batch.status in ("validating", "in_progress", "finalizing"):
        time.sleep(0.05)
        batch = server.openai.batches.retrieve(batch.id)
    usage = server.openai.files.content(batch.output_file_id).json()["response"]["body"]["usage"]
    assert usage["prompt_tokens"] == post(server, "/tokenize", **CHAT)["count"]


def test_a_raw_prompt_still_has_control_tokens(server):
    tokens = post(server, "/tokenize", prompt=TEXT)["tokens"]
    usage = post(server, "/v1/completions", prompt=TEXT, max_tokens=1)["usage"]
    assert (tokens.count(END_OF_TURN), usage["prompt_tokens"]) == (1, len(tokens))
