"""/v1/completions."""

from collections.abc import Callable, Sequence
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
    suffix: str = ""
    """Unless it is empty, the reply is what belongs between a prompt and this."""
    max_tokens: Integer = 16
    echo: bool = False
    logprobs: Annotated[Integer | None, BeforeValidator(_false_as_none)] = None
    add_special_tokens: bool = True

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> ChoicesRenderer:
        stop_token_ids = self.stop_token_ids
        if self.suffix and not self.ignore_eos:
            stop_token_ids = [
                *stop_token_ids,
                *input_processor.fim_encoder("suffix").stop_token_ids,
            ]
        with renamed_fields({"prompt_logprobs": "logprobs"}):
            params = self.sampling_params(
                max_tokens=self.max_tokens,
                logprobs=self.logprobs,
                prompt_logprobs=self.logprobs if self.echo else None,
                stop_token_ids=stop_token_ids,
            )
        prompts = self._prompts()
        encode = self._encoder(input_processor, len(prompts))
        choices: list[_CompletionChoice] = []
        echoed = 0
        names = {"structured_outputs": self.structured_field, "prompt_logprobs": "logprobs"}
        for position, prompt in enumerate(prompts):
            if len(prompts) > 1:
                names["prompt"] = f"prompt[{position}]"
            with renamed_fields(names):
                requests = input_processor.requests(encode(prompt), params, urgency)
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

    def _encoder(
        self, input_processor: InputProcessor, num_prompts: int
    ) -> Callable[[Prompt], list[int]]:
        """Returns the function that gives a prompt's tokens, with the suffix if there is one."""
        special = self.add_special_tokens

        def plain(prompt: Prompt) -> list[int]:
            if not isinstance(prompt, str):
                return prompt
            return input_processor.tokenize_prompt(prompt, "prompt", add_special_tokens=special)

        if not self.suffix:
            return plain
        fim = input_processor.fim_encoder("suffix")
        if self.echo and self.logprobs is not None:
            raise InvalidRequest(
                "suffix is not supported with both echo and logprobs; leave one out", "suffix"
            )
        input_processor.refuse_huge(self.suffix, "suffix")
        suffix = fim.encode_suffix(self.suffix)
        if num_prompts > 1:
            _check_copies("suffix", len(suffix), num_prompts)

        def with_suffix(prompt: Prompt) -> list[int]:
            if isinstance(prompt, str):
                input_processor.refuse_huge(prompt, "prompt")
                prompt = fim.encode_prefix(prompt)
            return fim.prompt(prompt, suffix, has_bos=special)

        return with_suffix

    def _prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(Prompt, self.prompt)]
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise InvalidRequest(
                f"the number of prompts times n must be at most {MAX_CHOICES}; "
                f"got {len(self.prompt)} x {self.n}",
                "prompt",
            )
        for field in ("logit_bias", "stop_token_ids"):
            _check_copies(field, len(getattr(self, field)), len(self.prompt))
        return cast(list[Prompt], self.prompt)


def _check_copies(field: str, size: int, num_prompts: int) -> None:
    """Every prompt gets its own checked copy of some fields, which a small body could multiply."""
    if num_prompts * size > MAX_VALUES:
        raise InvalidRequest(
            f"the number of prompts times the size of {field} must be at most {MAX_VALUES:,}; "
            f"got {num_prompts} x {size}",
            field,
        )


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
