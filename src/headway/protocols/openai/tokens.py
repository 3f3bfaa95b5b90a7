"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import ClassVar

from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest
from headway.protocols.body import Body, Unsupported
from headway.protocols.openai.bodies import UNSUPPORTED_IN_TEMPLATES, Messages
from headway.protocols.openai.choices import token_text
from headway.protocols.openai.tools import Tools, tool_options, with_function_calls
from headway.protocols.parsing import TokenIds
from headway.urgency import Urgency
from headway.validation.values import Json, refusal

MAX_TEXT_BYTES = 2**20
"""The tokenizer takes some 80 bytes of memory for each byte of text."""


class TokenizeBody(Body):
    """Turns a prompt, or a chat in its template, into token ids."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED_IN_TEMPLATES

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    tools: Tools | None = None
    return_token_strs: bool = False

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> Json:
        tokens = self._tokens(input_processor)
        texts = None
        if self.return_token_strs:
            texts = [token_text(input_processor.tokenizer, token) for token in tokens]
        return {
            "count": len(tokens),
            "max_model_len": input_processor.max_model_len,
            "tokens": tokens,
            "token_strs": texts,
        }

    def _tokens(self, input_processor: InputProcessor) -> list[int]:
        if self.prompt is not None and self.messages is None:
            if (size := len(self.prompt.encode(errors="replace"))) > MAX_TEXT_BYTES:
                raise refusal("prompt", f"be at most {MAX_TEXT_BYTES} bytes", size)
            special = self.add_special_tokens is not False
            return input_processor.tokenize(self.prompt, add_special_tokens=special)
        if self.prompt is not None or self.messages is None:
            raise InvalidRequest("send either prompt or messages", "prompt")
        if self.add_special_tokens:
            raise InvalidRequest(
                "add_special_tokens is not supported with messages: the chat template adds them",
                "add_special_tokens",
            )
        return input_processor.chat_prompt(
            with_function_calls(self.messages),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
            tool_options=tool_options(self.tools or ()),
        ).tokens


class DetokenizeBody(Body):
    """Turns token ids into text."""

    tokens: TokenIds

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> Json:
        return {"prompt": input_processor.detokenize(self.tokens)}
