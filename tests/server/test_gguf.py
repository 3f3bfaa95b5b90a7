import json

from headway.llm import LLM, SamplingParams
from tests.engine import templates
from tests.server.process import serving_all
from tests.tiny_gguf import convert

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def test_a_file_in_two_stages_answers_as_it_does_whole_and_calls_tools(tiny_model, tmp_path):
    contents = convert(tiny_model).changed({"tokenizer.chat_template": templates.HERMES})
    file = contents.stored_as("Q4_0").write(tmp_path / "tiny.gguf")
    (whole,) = LLM(file).generate("Hello", SamplingParams(temperature=0, max_tokens=12))

    with serving_all("tiny.gguf", "--stages=2", cwd=tmp_path) as server:
        reply = server.complete(model="tiny.gguf", temperature=0, max_tokens=12).json()
        assert reply["choices"][0]["text"] == whole.outputs[0].text

        forced = {"type": "function", "function": {"name": "weather"}}
        reply = server.chat(tools=[WEATHER], tool_choice=forced, max_tokens=200, seed=0).json()
        call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
