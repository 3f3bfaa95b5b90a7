import pytest
from agents import Agent, ModelSettings, OpenAIProvider, RunConfig, Runner, function_tool
from pydantic import BaseModel

from tests.clients.models import CHAT

SETTINGS = ModelSettings(temperature=0, max_tokens=80)


@pytest.fixture(params=[{}, {"use_responses": False}], ids=["responses", "chat"])
def config(server, request):
    """The default provider would read a model's name up to its slash as a provider's."""
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="none", **request.param)
    return RunConfig(model_provider=provider, tracing_disabled=True)


def test_a_streamed_run_calls_a_tool_and_answers_from_it(loop, config):
    cities = []

    @function_tool
    def get_weather(city: str) -> str:
        """Gives the current weather in a city."""
        cities.append(city)
        return f"It is 17 degrees in {city}."

    async def run():
        agent = Agent("Forecaster", model=CHAT, model_settings=SETTINGS, tools=[get_weather])
        result = Runner.run_streamed(agent, "What is the weather in Paris?", run_config=config)
        return result, [event async for event in result.stream_events()]

    result, events = loop.run(run())
    assert cities == ["Paris"]
    assert "17" in result.final_output
    steps = [event.name for event in events if event.type == "run_item_stream_event"]
    assert steps == ["tool_called", "tool_output", "message_output_created"]
    raw = [event.data for event in events if event.type == "raw_response_event"]
    deltas = [each.delta for each in raw if each.type == "response.output_text.delta"]
    assert "".join(deltas) == result.final_output


class Person(BaseModel):
    name: str
    age: int


def test_a_run_gives_its_output_type(loop, config):
    agent = Agent(
        "Clerk",
        instructions="Give the person's name and age as JSON.",
        model=CHAT,
        model_settings=SETTINGS,
        output_type=Person,
    )
    result = loop.run(Runner.run(agent, "Ada is 36 years old.", run_config=config))
    assert result.final_output == Person(name="Ada", age=36)
    assert result.context_wrapper.usage.output_tokens > 0


def test_a_run_continues_from_a_stored_response(server, loop):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="none")
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    agent = Agent("Clerk", model=CHAT, model_settings=SETTINGS.resolve(ModelSettings(store=True)))
    first = loop.run(Runner.run(agent, "My name is Ada.", run_config=config))
    earlier = {"previous_response_id": first.last_response_id}
    second = loop.run(Runner.run(agent, "What is my name?", run_config=config, **earlier))
    assert "Ada" in second.final_output
