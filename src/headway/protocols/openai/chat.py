"""/v1/chat/completions."""

from typing import ClassVar

from pydantic import Field

from headway.engine.chat.prompt import ChatPrompt, ReplyParser
from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest, renamed_fields
from headway.protocols.body import Unsupported
from headway.protocols.openai.bodies import GenerationBody, Messages
from headway.protocols.openai.chat_choice import ChatChoice
from headway.protocols.openai.generation import Envelope, Generation
from headway.protocols.openai.tools import ToolChoice, Tools, tool_use
from headway.protocols.openai.unsupported import IN_CHAT
from headway.protocols.parsing import Json, Whole
from headway.urgency import Urgency

_ENVELOPE = Envelope("chatcmpl-", whole="chat.completion", chunk="chat.completion.chunk")


class ChatBody(GenerationBody):
    """Generates the next turn of a chat."""

    unsupported: ClassVar[Unsupported] = IN_CHAT

    messages: Messages
    max_completion_tokens: Whole | None = None
    max_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: Whole = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: Whole | None = None

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or super().has_grammar

    def count_tokens(self, input_processor: InputProcessor) -> int:
        return len(self._prompt(input_processor).tokens)

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        names = {"max_tokens": limit, "logprobs": "top_logprobs"}
        with renamed_fields(names | {"structured_outputs": self.shape_field}):
            params = self.sampling_params(
                max_tokens=getattr(self, limit),
                logprobs=self.top_logprobs if self.logprobs else None,
                thinking_token_budget=self.thinking_token_budget,
            )
            prompt = self._prompt(input_processor)
            requests = input_processor.requests(prompt, params, urgency)
        choices = [
            ChatChoice(
                index, request, input_processor.tokenizer, ReplyParser(prompt, streams=self.stream)
            )
            for index, request in enumerate(requests)
        ]
        return self.generation(_ENVELOPE, choices)

    def _prompt(self, input_processor: InputProcessor) -> ChatPrompt:
        variables: Json = {}
        if effort := self.reasoning_effort:
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return input_processor.chat_prompt(
            self.messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
            use=tool_use(self.tools, self.tool_choice, is_parallel=self.parallel_tool_calls),
        )
