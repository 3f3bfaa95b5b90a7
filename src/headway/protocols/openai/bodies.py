"""What the bodies of language models share. `SamplingParams` checks the ranges."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NotRequired

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    SkipValidation,
    with_config,
)
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from headway.engine.params import SamplingParams
from headway.protocols.body import Fields, Unsupported
from headway.protocols.openai.generation import Choice, Envelope, Generation
from headway.protocols.openai.shapes import ShapedBody
from headway.protocols.parsing import FAIL_FAST, Json, StringOrStrings, TokenIds, Whole, expects


@with_config(ConfigDict(extra="allow", strict=True))
class Message(TypedDict):
    """One turn of a chat. Other keys are passed to the chat template."""

    role: str
    content: NotRequired[
        Annotated[
            str | Annotated[list[Json], FAIL_FAST] | None, expects("a string or a list of parts")
        ]
    ]


Messages = Annotated[list[Message], FAIL_FAST]


class StreamOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


def _parse_bias(bias: dict[Any, float]) -> dict[int, float]:
    return {int(token): value for token, value in bias.items()}


class GenerationBody(ShapedBody):
    """What chat and plain completions have in common."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Whole = 1
    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[
        dict[Any, SkipValidation[float]],  # `SamplingParams` stops at the first wrong value
        AfterValidator(_parse_bias),
        expects("an object that maps token ids to numbers"),
    ] = Field(default_factory=dict)
    seed: Whole | None = None
    stop: StringOrStrings | None = None
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False

    def sampling_params(
        self,
        *,
        max_tokens: int | None,
        logprobs: int | None,
        prompt_logprobs: int | None = None,
        thinking_token_budget: int | None = None,
    ) -> SamplingParams:
        """The arguments are what each format spells in its own way."""
        return SamplingParams(
            n=self.n,
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=self.shape(),
            thinking_token_budget=thinking_token_budget,
        )

    def generation(self, envelope: Envelope, choices: Sequence[Choice]) -> Generation:
        return Generation(
            envelope,
            choices,
            n=self.n,
            include_usage=self.stream_options.include_usage,
        )
