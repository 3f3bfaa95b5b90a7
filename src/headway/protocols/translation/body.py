"""A body that is answered as a chat."""

from headway.protocols.body import Body
from headway.protocols.openai.chat import ChatBody
from headway.protocols.parsing import Json, Whole, parse_body


class TranslatedBody(Body):
    """Its own fields are those that mean what they do in a chat, under the same names."""

    stream: bool = False
    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Whole | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json | None = None

    def chat_body(self, **translated: object) -> ChatBody:
        alike = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        return parse_body(
            ChatBody, alike | {"stream_options": {"include_usage": True}} | translated
        )
