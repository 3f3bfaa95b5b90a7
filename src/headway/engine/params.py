"""How to generate, in vLLM's spelling."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from headway.checkpoints.generation import MAX_TEMPERATURE, REPETITION_PENALTY_RANGE
from headway.engine.structured_outputs import StructuredOutputsParams
from headway.validation.values import (
    is_finite_number,
    is_whole_number,
    number,
    refusal,
    well_formed,
    whole_number,
)

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_LARGEST = 2**63 - 1
_RANGES = {
    "n": (whole_number, 1, MAX_CHOICES),
    "max_tokens": (whole_number, 0, _LARGEST),
    "thinking_token_budget": (whole_number, 0, _LARGEST),
    "top_k": (whole_number, -1, _LARGEST),
    "seed": (whole_number, -(2**63), 2**64 - 1),
    "logprobs": (whole_number, 0, MAX_LOGPROBS),
    "prompt_logprobs": (whole_number, 0, MAX_LOGPROBS),
    "temperature": (number, 0, MAX_TEMPERATURE),
    "top_p": (number, 0, 1),
    "min_p": (number, 0, 1),
    "repetition_penalty": (number, *REPETITION_PENALTY_RANGE),
    "presence_penalty": (number, -2, 2),
    "frequency_penalty": (number, -2, 2),
}
_NEVER_NONE = {"n", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Raises `InvalidRequest`, naming the field, for a value that cannot be used.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`, when None, take the
    checkpoint's defaults, or else the values that change nothing.
    """

    n: int = 1
    """How many replies to generate."""
    max_tokens: int | None = 16
    """A ceiling: a reply also ends when the context is full. 0 only scores the prompt."""
    temperature: float | None = None
    """Below 1e-5, the likeliest token is always taken."""
    top_k: int | None = None
    """0 and -1 keep every token."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    """The reply ends before the first of these to appear, which in a chat must be in the answer,
    not in the thinking. Empty strings stop nothing."""
    stop_token_ids: Collection[int] | None = None
    ignore_eos: bool = False
    """Whether to go on past the checkpoint's end-of-turn tokens."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each new token's own logprob."""
    prompt_logprobs: int | None = None
    """The same, for the prompt's tokens."""
    structured_outputs: StructuredOutputsParams | None = None
    """With one, `ignore_eos` has no effect."""
    thinking_token_budget: int | None = None
    """In a chat, a thought is brought to its end after this many tokens."""

    def __post_init__(self) -> None:
        # Collections are copied and NumPy's numbers unwrapped, so that what was checked stays so.
        store = partial(object.__setattr__, self)
        store("logit_bias", _logit_bias(self.logit_bias))
        store("stop", _stop_strings(self.stop))
        store("stop_token_ids", _stop_token_ids(self.stop_token_ids))
        for name, (check, low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None or name in _NEVER_NONE:
                store(name, check(name, value, low, high))
        if not isinstance(self.ignore_eos, bool):
            raise refusal("ignore_eos", "be true or false", self.ignore_eos)
        if not isinstance(shape := self.structured_outputs, StructuredOutputsParams | None):
            raise refusal("structured_outputs", "be StructuredOutputsParams", shape)


def _logit_bias(biases: object) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise refusal("logit_bias", "map token ids to numbers", biases)
    for token, bias in biases.items():
        if not (is_whole_number(token) and token >= 0):
            raise refusal("logit_bias", "have token ids as its keys", token)
        if not (is_finite_number(bias) and abs(bias) <= MAX_LOGIT_BIAS):
            limits = f"from {-MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}"
            raise refusal("logit_bias", f"hold numbers {limits}", bias)
    return {int(token): float(bias) for token, bias in biases.items()}


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, Sequence) and all(isinstance(text, str) for text in strings)):
        raise refusal("stop", "be a string or a list of strings", stop)
    if len(strings) > MAX_STOP_STRINGS:
        raise refusal("stop", f"have at most {MAX_STOP_STRINGS} strings", len(strings))
    if (longest := max(map(len, strings), default=0)) > MAX_STOP_LENGTH:
        raise refusal("stop", f"have at most {MAX_STOP_LENGTH} characters in a string", longest)
    return tuple(well_formed(text) for text in strings if text)


def _stop_token_ids(ids: object) -> tuple[int, ...]:
    if ids is None:
        return ()
    if not (isinstance(ids, Collection) and all(is_whole_number(i) and i >= 0 for i in ids)):
        raise refusal("stop_token_ids", "be a list of token ids", ids)
    return tuple(map(int, ids))
