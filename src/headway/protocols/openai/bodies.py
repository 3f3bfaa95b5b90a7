"""The fields that chat and plain completions share. `SamplingParams` checks their ranges."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, SkipValidation, with_config
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from headway.engine.params import SamplingParams
from headway.engine.structured_outputs import StructuredOutputsParams
from headway.exceptions import InvalidRequest
from headway.protocols.body import Body, Fields, Unsupported
from headway.protocols.openai.choices import Choice, ChoicesRenderer, ReplyLabels
from headway.protocols.parsing import (
    FAIL_FAST,
    Integer,
    StringOrStrings,
    Strings,
    TokenIds,
    expects,
)
from headway.validation.values import Json, renamed_fields

# Fields of OpenAI and vLLM that would change the result, and that Headway does not implement.
_UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": (),
    "best_of": (1,),
    "cache_salt": (),
    "grammar": ("",),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": (),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}

UNSUPPORTED_IN_TEMPLATES: Unsupported = {
    "chat_template": (),
    "documents": (),
    "mm_processor_kwargs": ({},),
}

UNSUPPORTED_IN_CHAT: Unsupported = {
    **_UNSUPPORTED,
    **UNSUPPORTED_IN_TEMPLATES,
    "add_special_tokens": (False,),
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": (),
    "modalities": (["text"],),
    "moderation": (),
    "store": (False,),
    "web_search_options": (),
}

UNSUPPORTED_IN_COMPLETIONS: Unsupported = {**_UNSUPPORTED, "prompt_embeds": ()}


_GUIDED = ("json", "regex", "choice", "grammar")
Schema = Annotated[Json | str, expects("a JSON Schema")]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None
    """Its `schema` is always enforced, whatever `strict` says."""


class StructuredOutputs(Fields):
    unsupported: ClassVar[Unsupported] = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None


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


LogitBias = Annotated[
    dict[Any, SkipValidation[float]],  # `SamplingParams` stops at the first wrong value
    AfterValidator(_parse_bias),
    expects("an object that maps token ids to numbers"),
]


class SamplingFields(Body):
    """The fields that have one name and meaning in all four APIs that generate text."""

    stream: bool = False
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: Integer | None = None
    ignore_eos: bool = False


class GenerationBody(SamplingFields):
    # Structured output has OpenAI's field, vLLM's, and vLLM's older ones.
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    stream_options: StreamOptions = StreamOptions()
    n: Integer = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: LogitBias = Field(default_factory=dict)
    stop: StringOrStrings | None = None
    stop_token_ids: TokenIds = Field(default_factory=list)

    @property
    def has_grammar(self) -> bool:
        return bool(self._constraints())

    @property
    def structured_field(self) -> str:
        """The field that an error about the structured output should name."""
        return next(iter(self._constraints()), "structured_outputs")

    def sampling_params(self, **others: Any) -> SamplingParams:
        """`others` are the settings that each route names differently."""
        constraints, field = self._constraints(), self.structured_field
        if len(constraints) > 1:
            raise InvalidRequest(f"give only one of {' and '.join(constraints)}", field)
        with renamed_fields({"structured_outputs": field}):
            structured = StructuredOutputsParams(**constraints[field]) if constraints else None
        settings = {name: getattr(self, name) for name in _SAMPLING_FIELDS} | others
        settings["structured_outputs"] = structured
        return SamplingParams(**settings)

    def renderer(self, labels: ReplyLabels, choices: Sequence[Choice]) -> ChoicesRenderer:
        include_usage = self.stream_options.include_usage
        return ChoicesRenderer(labels, choices, n=self.n, include_usage=include_usage)

    def _constraints(self) -> dict[str, dict[str, Any]]:
        constraints: dict[str, dict[str, Any]] = {}
        if self.response_format.type == "json_object":
            constraints["response_format"] = {"json_object": True}
        elif self.response_format.type == "json_schema":
            if (schema := (self.response_format.json_schema or {}).get("schema")) is None:
                field = "response_format.json_schema.schema"
                raise InvalidRequest(f"{field} is required", field)
            constraints["response_format"] = {"json": schema}
        if given := self.structured_outputs.model_dump(by_alias=True, exclude_defaults=True):
            constraints["structured_outputs"] = given
        for kind in _GUIDED:
            if (value := getattr(self, f"guided_{kind}")) is not None:
                constraints[f"guided_{kind}"] = {kind: value}
        return constraints


_SAMPLING_FIELDS = {each.name for each in fields(SamplingParams)} & set(GenerationBody.model_fields)
