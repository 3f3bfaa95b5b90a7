"""/v1/completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, cast

from pydantic import BeforeValidator

from headway.engine.input_processor import InputProcessor, check_together
from headway.engine.messages import Delta
from headway.exceptions import InvalidRequest
from headway.protocols.body import Unsupported
from headway.protocols.openai.bodies import UNSUPPORTED_IN_COMPLETIONS, GenerationBody
from headway.protocols.openai.choices import Choice, ChoicesRenderer, LogprobColumns, ReplyLabels
from headway.protocols.parsing import FAIL_FAST, MAX_VALUES, Integer, Strings, TokenIds, expects
from headway.urgency import Urgency
from headway.validation.values import Json, renamed_fields

MAX_CHOICES = 1024
"""The most that prompts times `n` may come to."""
MAX_ECHOED_CHARACTERS = 2**26
"""Over all choices. Tokens do not bound it, since one may have a hundred characters."""

_LABELS = ReplyLabels("cmpl-", whole="text_completion", chunk="text_completion")

Prompt = str | list[int]


def _false_as_none(value: object) -> object:
    """Clients that share code with chat send `logprobs: false` here too."""
    return None if value is False else value


class CompletionBody(GenerationBody):
    """Continues one prompt or many, given as text or as token ids."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED_IN_COMPLETIONS

    prompt: Annotated[
        str | TokenIds | Strings | Annotated[list[TokenIds], FAIL_FAST],
        expects("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Integer = 16
    echo: bool = False
    logprobs: Annotated[Integer | None, BeforeValidator(_false_as_none)] = None
    add_special_tokens: bool = True

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> ChoicesRenderer:
        with renamed_fields({"prompt_logprobs": "logprobs"}):
            params = self.sampling_params(
                max_tokens=self.max_tokens,
                logprobs=self.logprobs,
                prompt_logprobs=self.logprobs if self.echo else None,
            )
        prompts = self._prompts()
        choices: list[_CompletionChoice] = []
        echoed = 0
        names = {"structured_outputs": self.structured_field, "prompt_logprobs": "logprobs"}
        for position, prompt in enumerate(prompts):
            if len(prompts) > 1:
                names["prompt"] = f"prompt[{position}]"
            with renamed_fields(names):
                ids = prompt
                if isinstance(ids, str) and not self.add_special_tokens:
                    ids = input_processor.tokenize_prompt(ids, "prompt", add_special_tokens=False)
                requests = input_processor.requests(ids, params, urgency)
            echo = None
            if self.echo:
                echo = prompt if isinstance(prompt, str) else input_processor.detokenize(prompt)
            if (echoed := echoed + self.n * len(echo or "")) > MAX_ECHOED_CHARACTERS:
                raise InvalidRequest(
                    f"echo must come to at most {MAX_ECHOED_CHARACTERS:,} characters over all "
                    "choices; lower n or split the request",
                    "echo",
                )
            choices += [
                _CompletionChoice(index, request, input_processor.tokenizer, echo)
                for index, request in enumerate(requests, len(choices))
            ]
        check_together([choice.request for choice in choices])
        return self.renderer(_LABELS, choices)

    def _prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(Prompt, self.prompt)]
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise InvalidRequest(
                f"the number of prompts times n must be at most {MAX_CHOICES}; "
                f"got {len(self.prompt)} x {self.n}",
                "prompt",
            )
        # Every prompt gets its own checked copy of these, which a small body could multiply.
        for field in ("logit_bias", "stop_token_ids"):
            if len(self.prompt) * (size := len(getattr(self, field))) > MAX_VALUES:
                raise InvalidRequest(
                    f"the number of prompts times the size of {field} must be at most "
                    f"{MAX_VALUES:,}; got {len(self.prompt)} x {size}",
                    field,
                )
        return cast(list[Prompt], self.prompt)


@dataclass
class _CompletionChoice(Choice):
    echo: str | None
    """The prompt's text, until it has been sent."""

    def __post_init__(self) -> None:
        self._logprobs = None if self.request.logprobs is None else LogprobColumns(self.tokenizer)

    def whole(self, deltas: Sequence[Delta], reply_id: str) -> Json:
        echo, self.echo = self.echo, None
        if columns := self._logprobs:
            if echo is not None:
                columns.add_prompt(echo, self.request.prompt, deltas[0].prompt_logprobs or ())
            for delta in deltas:
                if delta.token is not None:
                    columns.add_output(delta.token, delta.logprobs)
        return {
            "index": self.index,
            "text": (echo or "") + "".join([delta.text for delta in deltas]),
            "logprobs": columns.take() if columns else None,
            "finish_reason": deltas[-1].finish_reason,
        }
