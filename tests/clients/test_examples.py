"""The examples in the docs, pointed at the server."""

import re

import pytest
from agents import ModelSettings, Runner

from tests import manual
from tests.clients.models import CHAT


def run_examples(page, server, pages_model=manual.CHAT, section=None):
    exec(manual.examples(page, {manual.URL: server.url, pages_model: CHAT}, section), names := {})
    return names


def test_each_client_connects(server, loop):
    made = run_examples("docs/guide/clients.md", server, pages_model=CHAT)
    question = "What is the capital of France?"
    brief = {"temperature": 0, "max_tokens": 10}
    ask = {"model": CHAT, "messages": [{"role": "user", "content": question}]}
    agent = made["agent"].clone(model_settings=ModelSettings(**brief))
    answers = [
        made["openai"].chat.completions.create(**ask, **brief).choices[0].message.content,
        made["anthropic"].messages.create(**ask, max_tokens=10, extra_body=brief).content[0].text,
        made["chat"].invoke(question, **brief).text,
        loop.run(Runner.run(agent, question, run_config=made["config"])).final_output,
        made["llm"].complete(question, **brief).text,
    ]
    assert [answer for answer in answers if "Paris" not in answer] == []
    vector = made["embeddings"].embed_query(question)
    assert made["embed_model"].get_query_embedding(question) == pytest.approx(vector, abs=1e-4)


def test_the_examples_of_schemas_and_tools_run(server, capsys):
    run_examples("docs/guide/tools.md", server)
    shaped, call, custom_input = capsys.readouterr().out.splitlines()
    assert shaped.startswith("is_high=")
    assert "name='tide_table'" in call
    assert re.fullmatch("[01][0-9]:[0-5][0-9]", custom_input)


@pytest.mark.parametrize("section", ["The Responses API", "The Messages API"])
def test_a_formats_example_prints_its_answer(server, capsys, section):
    run_examples("docs/reference/http.md", server, section=section)
    assert capsys.readouterr().out.strip()
