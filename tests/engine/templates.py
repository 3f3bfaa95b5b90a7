"""Small chat templates that write tool calls as the published ones do."""

from tests.tiny import CHATML, update_json, write_checkpoint

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

HERMES = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}" + _PROMPT
)
LLAMA = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}" + _PROMPT
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)
THINKING = HERMES + "<think>{% if enable_thinking is false %}</think>{% endif %}"
DROPS_THINKING = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}" + _PROMPT + "<think>"
)
"""Shows a reply's thinking only until the user speaks again."""

_JSON_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
_LAST_USER = (
    "{% set ns = namespace(user=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
)
ONE_SYSTEM = (
    _LAST_USER
    + "{{ raise_exception('no user') if ns.user < 0 }}"
    + _TOOLS
    + "{% for m in messages %}"
    "{{ raise_exception('system goes first') if m.role == 'system' and not loop.first }}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.index0 > ns.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{% set _ = c.function.arguments.items() %}"
    + _JSON_CALL
    + "{% endfor %}<|im_end|>\n{% endfor %}"
    + _PROMPT
    + "<think>"
)
"""As Qwen3.5's. It needs a user, and objects as arguments."""
HOISTS_SYSTEM = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    + HERMES.replace("in messages", "in messages if m.role != 'system'")
)
ONE_CALL = (
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
    "{% for name, p in t.function.parameters.properties | items if name != 'description' %}"
    " {{ name }}: {{ p.type }} {{ p.description }}"
    "{{ ' = ' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}"
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    "{{ raise_exception('thinking or text') if m.tool_calls and m.thinking and m.content }}"
    "<|im_start|>{{ m.role }}{{ ' ' + m.name if m.role == 'tool' }}\n"
    "{{ m.thinking if m.tool_calls }}{{ m.content }}"
    "{% for c in (m.tool_calls or [])[:1] %}"
    + _JSON_CALL
    + "{% endfor %}<|im_end|>\n{% endfor %}"
    + _PROMPT
)
"""As gpt-oss's. It summarises schemas, reads `thinking` and needs a result's name."""
SHORT_IDS = (
    _TOOLS + "{% for m in messages[(messages[0].role == 'system') | int:] "
    "if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('must alternate') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ raise_exception('empty') if m.role == 'assistant' and not m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    "<|im_start|>{{ m.role }}\n{{ m.content if not m.tool_calls }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
    + _JSON_CALL
    + "{{ c.id }}{% endfor %}<|im_end|>\n{% endfor %}"
    + _PROMPT
)
"""As Mistral's. It drops text beside calls, and the system prompt unless the user spoke last."""
THINKING_PARTS = HERMES.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<think>' + part.thinking + '</think>' if part.thinking else part.text }}"
    "{% endfor %}{% endif %}",
)
"""As Ministral's."""
NO_NULL_TYPE = (
    "{% for t in tools or [] %}{% for _, p in t.function.parameters.properties | items %}"
    "{{ raise_exception('null') if 'null' in p.type }}{% endfor %}{% endfor %}" + HERMES
)
"""As Hermes's own."""
IGNORES_CALLS = (
    "{% if tools and '/override' not in messages[0].content %}{{ tools | tojson }} Write "
    '<tool_call>{"name": <function-name>, "arguments": <args-json-object>}</tool_call>{% endif %}'
    "{# <think> #}" + CHATML
)
"""As SmolLM3's. Calls and thinking must be in a message's content."""


def write_with_template(folder, template):
    write_checkpoint(folder)
    update_json(folder / "tokenizer_config.json", chat_template=template)
    return folder
