import numpy as np
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

from tests.clients.models import CHAT, EMBEDDER


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def llm(server, request):
    return ChatOpenAI(
        model=CHAT,
        base_url=f"{server.url}/v1",
        api_key="none",
        temperature=0,
        max_tokens=80,
        use_responses_api=request.param,
    )


@tool
def get_weather(city: str) -> str:
    """Gives the current weather in a city."""
    return f"It is 17 degrees in {city}."


class Person(BaseModel):
    """Records a person."""

    name: str
    age: int


def streamed(llm, messages):
    first, *rest = llm.stream(messages)
    return sum(rest, first)


def test_a_chat_is_the_same_whole_and_streamed(llm):
    messages = [("system", "Be brief."), ("user", "What is the capital of France?")]
    reply = llm.invoke(messages)
    assert "Paris" in reply.text
    assert reply.usage_metadata["output_tokens"] > 0
    assert streamed(llm, messages).text == reply.text


@pytest.mark.parametrize("ask", [lambda llm, m: llm.invoke(m), streamed], ids=["whole", "streamed"])
def test_a_tool_is_called_and_its_result_is_used(llm, ask):
    llm = llm.bind_tools([get_weather])
    messages = [HumanMessage("What is the weather in Paris?")]
    reply = ask(llm, messages)
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    assert "17" in ask(llm, [*messages, reply, get_weather.invoke(call)]).text


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_output_is_structured(llm, method):
    question = "Ada is 36 years old. Give her name and age as JSON."
    person = llm.with_structured_output(Person, method=method).invoke(question)
    assert person == Person(name="Ada", age=36)


def test_a_query_is_nearest_to_the_text_that_answers_it(server):
    embeddings = OpenAIEmbeddings(
        model=EMBEDDER,
        base_url=f"{server.url}/v1",
        api_key="none",
        check_embedding_ctx_length=False,
    )
    texts = ["Bread needs yeast.", "The moon pulls the sea.", "Cats sleep all day."]
    vectors = np.array(embeddings.embed_documents(texts))
    assert vectors.shape == (3, 384)
    assert np.argmax(vectors @ embeddings.embed_query("What causes tides?")) == 1
