"""llama.cpp's /infill, which editors call for the code at the cursor."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from headway.engine.fim import Snippet
from headway.engine.input_processor import InputProcessor
from headway.engine.line_limits import LineLimits
from headway.engine.messages import Delta, Request
from headway.engine.params import MAX_LOGIT_BIAS, SamplingParams
from headway.engine.structured_outputs import StructuredOutputsParams
from headway.protocols.body import Body, Fields, Unsupported
from headway.protocols.openai.bodies import LogitBias
from headway.protocols.parsing import FAIL_FAST, Integer, StringOrStrings, Strings
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer
from headway.urgency import Urgency
from headway.validation.values import Json, renamed_fields

MAX_COMPLETIONS = 16
"""Each repeats the prompt in its reply, and an editor shows only a few."""
MAX_SNIPPETS = 1024
MAX_RESPONSE_FIELDS = 256
REPLY_TOKENS = 256
"""A trimmed prompt leaves this much of the context for the reply, or a quarter if that is less.
It does not follow `n_predict`, so that a request that warms the cache is trimmed like the next."""

_ECHOED_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "stop")
_RANDOM_SEEDS = (-1, 2**32 - 1)
_SAMPLERS_OFF: dict[str, dict[str, float]] = {
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
}
"""The settings that stand for a sampler that `samplers` leaves out."""
_INFILL_MIN_P = 0.25
"""Stands for llama.cpp's `infill` sampler, which keeps only tokens with a probability of 0.2."""


def _pairs_as_object(bias: Any) -> object:
    """llama.cpp also takes a list of `[token, bias]`, in which false bans the token."""
    if not (isinstance(bias, list) and all(type(x) is list and len(x) == 2 for x in bias)):
        return bias
    return {str(token): -MAX_LOGIT_BIAS if value is False else value for token, value in bias}


class ExtraInput(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(Body):
    """Generates the code between a prefix and a suffix, in the format of llama.cpp's server."""

    unsupported: ClassVar[Unsupported] = {
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "lora": (),
        "min_keep": (0, 1),
        "mirostat": (0,),
        "n_probs": (0,),
        "repeat_last_n": (-1, 64),
        "return_progress": (False,),
        "timings_per_token": (False,),
        "top_n_sigma": (-1,),
        "typical_p": (1,),
        "xtc_probability": (0,),
    }

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraInput], Field(max_length=MAX_SNIPPETS), FAIL_FAST] = Field(
        default_factory=list
    )
    prompt: str = ""
    """The end of the prefix. Editors send the cursor's line here."""
    n_predict: Annotated[Integer, Field(ge=-1)] | None = None
    max_tokens: Annotated[Integer, Field(ge=-1)] = -1
    n_cmpl: Annotated[Integer, Field(le=MAX_COMPLETIONS)] | None = None
    n: Annotated[Integer, Field(le=MAX_COMPLETIONS)] = 1
    n_indent: Annotated[Integer, Field(ge=0)] = 0
    t_max_predict_ms: float = 0
    stream: bool = False
    return_tokens: bool = False
    response_fields: Annotated[Strings, Field(max_length=MAX_RESPONSE_FIELDS)] = Field(
        default_factory=list
    )

    samplers: Strings | None = None
    temperature: float = 0.8
    top_k: Integer = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Annotated[LogitBias, BeforeValidator(_pairs_as_object)] = Field(
        default_factory=dict
    )
    seed: Integer = -1
    stop: StringOrStrings | None = None
    ignore_eos: bool = False
    grammar: str = ""
    json_schema: Json | None = None

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar) or self.json_schema is not None

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> "InfillRenderer":
        fim, context = input_processor.fim_encoder("/infill"), input_processor.max_model_len
        names = {
            "max_tokens": "max_tokens" if self.n_predict is None else "n_predict",
            "n": "n" if self.n_cmpl is None else "n_cmpl",
            "repetition_penalty": "repeat_penalty",
            "structured_outputs": "grammar" if self.grammar else "json_schema",
        }
        with renamed_fields(names):
            params = self._sampling_params(getattr(self, names["max_tokens"]), fim.stop_token_ids)
            tokens, is_trimmed = fim.fitted_prompt(
                self.input_prefix + self.prompt,
                self.input_suffix,
                [Snippet(each.filename, each.text) for each in self.input_extra],
                context - min(REPLY_TOKENS, context // 4),
            )
            requests = input_processor.requests(tokens, params, urgency)
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None
        limits = LineLimits(self.n_indent, seconds)
        settings = {name: getattr(params, name) for name in _ECHOED_SETTINGS}
        settings |= {"n_predict": requests[0].max_tokens, "n_ctx": context}
        echoed = {
            "prompt": input_processor.tokenizer.decode(tokens),
            "generation_settings": settings,
            "truncated": is_trimmed,
        }
        return InfillRenderer(
            [replace(each, line_limits=limits) for each in requests], self, echoed
        )

    def _sampling_params(self, max_tokens: int, fim_tokens: Sequence[int]) -> SamplingParams:
        shape = None
        if self.has_grammar:
            shape = StructuredOutputsParams(grammar=self.grammar or None, json=self.json_schema)
        params = SamplingParams(
            n=self.n if self.n_cmpl is None else self.n_cmpl,
            max_tokens=None if max_tokens < 0 else max_tokens,
            temperature=max(self.temperature, 0),
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=None if self.seed in _RANDOM_SEEDS else self.seed,
            stop=self.stop,
            stop_token_ids=() if self.ignore_eos else fim_tokens,
            ignore_eos=self.ignore_eos,
            structured_outputs=shape,
        )
        if self.samplers is None:
            return params
        changes: Json = {}
        for name in _SAMPLERS_OFF.keys() - self.samplers:
            changes |= _SAMPLERS_OFF[name]
        if "infill" in self.samplers:
            changes["min_p"] = max(changes.get("min_p", self.min_p), _INFILL_MIN_P)
        if params.temperature == 0:  # a caller who asks for the likeliest token gets it
            changes["temperature"] = 0
        return replace(params, **changes)


@dataclass
class _Completion:
    index: int
    deltas: list[Delta] = field(default_factory=list)
    first_token_at: float = 0
    last_token_at: float = 0


class InfillRenderer(ReplyRenderer):
    """A whole reply is one object, or a list of them for several completions."""

    def __init__(self, requests: Sequence[Request], body: InfillBody, echoed: Json) -> None:
        """`echoed` holds the fields that each completion repeats of its request."""
        self.requests = requests
        self._body = body
        self._echoed = echoed
        self._prompt_tokens = len(requests[0].prompt)
        self._completions = {request.id: _Completion(i) for i, request in enumerate(requests)}

    def start(self, identity: ReplyIdentity) -> None:
        self._model, self._started_at = identity.model, time.monotonic()

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        chunks = []
        for delta in deltas:
            completion = self._add(delta)
            if delta.token is not None:
                chunks.append(self._piece(completion, delta.text, [delta.token], is_last=False))
            if delta.is_last:
                chunks.append(self._last(completion, "", []))
        return chunks

    def collect(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._add(delta)

    def whole(self) -> Any:
        replies = []
        for completion in self._completions.values():
            text = "".join([delta.text for delta in completion.deltas])
            tokens = [delta.token for delta in completion.deltas if delta.token is not None]
            replies.append(self._last(completion, text, tokens if self._body.return_tokens else []))
        return replies if len(replies) > 1 else replies[0]

    def _add(self, delta: Delta) -> _Completion:
        completion = self._completions[delta.request_id]
        completion.last_token_at = time.monotonic()
        if not completion.deltas:
            completion.first_token_at = completion.last_token_at
        completion.deltas.append(delta)
        return completion

    def _piece(
        self, completion: _Completion, text: str, tokens: list[int], *, is_last: bool
    ) -> Json:
        return {
            "index": completion.index,
            "content": text,
            "tokens": tokens,
            "stop": is_last,
            "id_slot": -1,
            "tokens_predicted": len(completion.deltas) - (completion.deltas[-1].token is None),
            "tokens_evaluated": self._prompt_tokens,
        }

    def _last(self, completion: _Completion, text: str, tokens: list[int]) -> Json:
        cached, last = completion.deltas[0].cached_tokens, completion.deltas[-1]
        stop_type = "eos" if last.finish_reason == "stop" else "limit"
        reply = self._piece(completion, text, tokens, is_last=True)
        prefill = completion.first_token_at - self._started_at
        decode = completion.last_token_at - completion.first_token_at
        reply |= self._echoed | {
            "model": self._model,
            "has_new_line": any("\n" in delta.text for delta in completion.deltas),
            "stop_type": "word" if last.stop_string else stop_type,
            "stopping_word": last.stop_string or "",
            "tokens_cached": cached,
            "timings": {
                "cache_n": cached,
                **_timings("prompt", self._prompt_tokens - cached, prefill),
                **_timings("predicted", reply["tokens_predicted"], decode),
            },
        }
        return _selected(reply, paths) if (paths := self._body.response_fields) else reply


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _selected(reply: Json, paths: Sequence[str]) -> Json:
    """A path such as `timings/prompt_n` becomes a key. One that leads nowhere is left out."""
    nested = {
        f"{name}/{key}": inner
        for name, value in reply.items()
        if isinstance(value, dict)
        for key, inner in value.items()
    }
    known = reply | nested
    return {path: known[path] for path in paths if path in known}
