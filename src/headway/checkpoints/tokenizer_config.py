"""tokenizer_config.json: which tokens are special, and often the chat template."""

from dataclasses import dataclass

from headway.checkpoints.documents import Document, parse, read_object
from headway.checkpoints.source import Source


@dataclass(frozen=True)
class TokenizerConfig:
    special_tokens: dict[str, str]
    """By the names that templates use, such as "bos_token"."""
    chat_template: str | None


class _NamedTemplate(Document):
    name: str
    template: str


class _Templates(Document):
    chat_template: list[_NamedTemplate] | str | None = None


def read_tokenizer_config(source: Source) -> TokenizerConfig:
    fields = read_object(source.find("tokenizer_config.json"))
    template = parse(_Templates, fields, "tokenizer_config.json").chat_template
    if isinstance(template, list):
        template = next((named.template for named in template if named.name == "default"), None)
    if "eos_token" not in fields:  # older checkpoints name their tokens in a file of their own
        fields = read_object(source.find("special_tokens_map.json")) | fields

    special_tokens = {}
    for name, value in fields.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            special_tokens[name] = text
    return TokenizerConfig(special_tokens, template)
