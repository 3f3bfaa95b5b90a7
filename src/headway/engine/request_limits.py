"""Limits on what multiplies within one request: its prompts, choices, tokens and logprobs."""

from collections.abc import Sequence

from headway.engine.messages import Request
from headway.engine.params import SamplingParams
from headway.exceptions import InvalidRequest

MAX_LOGPROB_VALUES = 2**21
"""A token's own logprob is one value, and each of the likeliest tokens beside it is another."""
MAX_TOKENS_IN_ALL = 2**24
"""The most tokens in a request, over all choices. Each choice counts its prompt again."""


def fitted_max_tokens(params: SamplingParams, prompt_len: int, max_tokens: int) -> int:
    """Refuses one prompt's choices if they are too large. Where the caller gave no `max_tokens`,
    a reply ends when it reaches a limit, as it does when the context is full."""
    n, each = params.n, _values(params.logprobs)
    scored = prompt_len * _values(params.prompt_logprobs)
    if params.max_tokens is None:
        room = MAX_TOKENS_IN_ALL // n - prompt_len
        if each:
            room = min(room, (MAX_LOGPROB_VALUES // n - scored) // each)
        max_tokens = min(max_tokens, max(room, 1))
    field = "prompt_logprobs" if scored else "logprobs"
    _check(n * (prompt_len + max_tokens), n * (scored + max_tokens * each), field)
    return max_tokens


def check_together(requests: Sequence[Request]) -> None:
    """Refuses the choices of several prompts if they are too large for one reply."""
    drawn = sum(request.max_tokens * _values(request.logprobs) for request in requests)
    tokens = sum(len(request.prompt) + request.max_tokens for request in requests)
    _check(tokens, prompt_logprob_values(requests) + drawn, "logprobs")


def prompt_logprob_values(requests: Sequence[Request]) -> int:
    return sum(len(request.prompt) * _values(request.prompt_logprobs) for request in requests)


def _values(top: int | None) -> int:
    return 0 if top is None else top + 1


def _check(tokens: int, values: int, field: str) -> None:
    if tokens > MAX_TOKENS_IN_ALL:
        raise InvalidRequest(
            f"n times the tokens of the prompts and their replies must be at most "
            f"{MAX_TOKENS_IN_ALL:,}; got {tokens:,}. Lower max_tokens or split the request",
            "n",
        )
    if values > MAX_LOGPROB_VALUES:
        raise InvalidRequest(
            f"{field} must come to at most {MAX_LOGPROB_VALUES:,} values in one request, counting "
            f"each token of each choice and the likeliest tokens beside it; got {values:,}. "
            "Ask for fewer, lower max_tokens or split the request",
            field,
        )
