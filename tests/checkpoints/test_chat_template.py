import pytest
from jinja2.exceptions import SecurityError

from headway.checkpoints import Checkpoint
from tests.tiny import update_json, write_json

MESSAGES = [
    {"role": "system", "content": "Be <brief> & naïve."},
    {"role": "user", "content": " Hello "},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Goodbye"},
]

EVERY_FEATURE = """{{ bos_token }}{{ strftime_now('%Y') | length }} {{ tools is none }} {{ mood }}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message | tojson }} {{ message | tojson(indent=1, sort_keys=true) }}
        {% continue %}
    {% elif message.role == 'assistant' %}
        {% generation %}
            {% set seen.turns = seen.turns + 1 %}
{{ message.content }}{{ eos_token }}
        {% endgeneration %}
    {% elif message.role == 'user' %}
{{ seen.turns }} {{ message.content | trim }}
    {% else %}
        {{ raise_exception('unknown role') }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}Reply:{% endif %}
"""


def render(model, messages=MESSAGES, add_generation_prompt=True, **variables) -> str:
    return Checkpoint.open(model).chat_template.render(
        messages, add_generation_prompt=add_generation_prompt, variables=variables
    )


def reference(model, messages=MESSAGES, add_generation_prompt=True, **variables) -> str:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
    )


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_rendering_agrees_with_transformers(folder, add_generation_prompt):
    update_json(folder / "tokenizer_config.json", chat_template=EVERY_FEATURE)
    options = {"add_generation_prompt": add_generation_prompt, "mood": "calm"}
    assert render(folder, **options) == reference(folder, **options)


@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:]])
def test_a_real_template_agrees_with_transformers(real_model, messages):
    assert render(real_model, messages) == reference(real_model, messages)


def test_the_default_is_taken_from_a_list_of_templates(folder):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "chat"}]
    update_json(folder / "tokenizer_config.json", chat_template=templates)
    assert render(folder) == "chat"


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_gets_the_template_for_them(folder, in_files):
    if in_files:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
        (folder / "chat_template.jinja").write_text("chat")
    else:
        names = {"tool_use": "tools", "default": "chat"}
        templates = [{"name": name, "template": text} for name, text in names.items()]
        update_json(folder / "tokenizer_config.json", chat_template=templates)
    tools = [{"name": "weather"}]
    assert render(folder, tools=tools) == reference(folder, tools=tools) == "tools"
    assert render(folder) == "chat"


def test_a_template_file_wins_and_may_come_from_windows(folder):
    (folder / "chat_template.jinja").write_bytes("é\r\n{{ eos_token }}".encode("utf-8-sig"))
    assert render(folder) == "é\n<|im_end|>"


def test_special_tokens_are_found_in_older_spellings(folder):
    write_json(folder / "special_tokens_map.json", {"eos_token": "</s>"})
    write_json(
        folder / "tokenizer_config.json",
        {"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}{{ eos_token }}"},
    )
    assert render(folder) == "<s></s>"


def test_a_base_model_has_no_template(folder):
    (folder / "tokenizer_config.json").unlink()
    assert Checkpoint.open(folder).chat_template is None


def test_a_template_that_does_not_parse_is_refused(folder, refusal):
    (folder / "chat_template.jinja").write_text("\n{% for %}")
    assert "line 2 of the chat template" in refusal(folder)


@pytest.mark.parametrize("template", ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}"])
def test_a_template_is_sandboxed(folder, template):
    update_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(SecurityError):
        render(folder)
