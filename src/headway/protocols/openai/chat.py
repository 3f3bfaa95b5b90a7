"""/v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from headway.checkpoints.tokenizer import Tokenizer
from headway.exceptions import InvalidRequest, spelled
from headway.llm.frontend import Frontend
from headway.llm.messages import Delta, Request
from headway.protocols.openai.bodies import GenerationBody, Messages
from headway.protocols.openai.generation import Envelope, Generation
from headway.protocols.openai.logprobs import chat_logprobs
from headway.protocols.openai.unsupported import IN_CHAT, Unsupported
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
    chat_template_kwargs: Json | None = None

    def prepare(self, frontend: Frontend, urgency: Urgency) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        with spelled({"max_tokens": limit, "logprobs": "top_logprobs"}):
            params = self.sampling_params(
                max_tokens=getattr(self, limit),
                logprobs=self.top_logprobs if self.logprobs else None,
            )
            prompt = frontend.chat_prompt(
                self.messages,
                add_generation_prompt=self.add_generation_prompt,
                template_kwargs=self.chat_template_kwargs,
            )
            requests = frontend.requests(prompt, params, urgency, chat=True)
        choices = [
            _ChatChoice(index, request, frontend.tokenizer)
            for index, request in enumerate(requests)
        ]
        return self.generation(_ENVELOPE, choices)


@dataclass(frozen=True, slots=True)
class _ChatChoice:
    index: int
    request: Request
    tokenizer: Tokenizer

    def opening(self) -> Json:
        # The official client's stream helper needs the choices to first appear in order.
        return {
            "index": self.index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }

    def chunk(self, delta: Delta) -> Json:
        return {
            "index": self.index,
            "delta": {"content": delta.text},
            "logprobs": self._logprobs((delta,)),
            "finish_reason": delta.finish_reason,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        content = "".join(delta.text for delta in deltas)
        return {
            "index": self.index,
            "message": {"role": "assistant", "content": content, "refusal": None},
            "logprobs": self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }

    def _logprobs(self, deltas: Sequence[Delta]) -> Json | None:
        if self.request.logprobs is None:
            return None
        return chat_logprobs(self.tokenizer, [delta.logprobs for delta in deltas if delta.logprobs])
