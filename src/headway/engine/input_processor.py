"""The caller's side of an engine: prompts and parameters in, checked requests out."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeVar

from headway.backends.sampling import Sampling
from headway.checkpoints import ModelMetadata
from headway.engine.chat.conversation import ChatPrompt, Conversation
from headway.engine.chat.history import Message
from headway.engine.chat.prompter import ChatPrompter
from headway.engine.chat.thinking import ThinkingBudget, ThinkingState
from headway.engine.chat.tools import ToolOptions
from headway.engine.fim import FimEncoder, find_fim_tokens
from headway.engine.grammars.pool import GrammarPool
from headway.engine.messages import Request
from headway.engine.params import SamplingParams
from headway.exceptions import ContextLengthExceeded, InvalidRequest
from headway.scheduling.tokens.sequence import NO_HINTS
from headway.urgency import Urgency
from headway.validation.values import is_whole_number, refusal, well_formed

if TYPE_CHECKING:
    from headway.checkpoints.transformers import TransformersCheckpoint

T = TypeVar("T")

MAX_LOGPROB_VALUES = 2**21
"""A token's own logprob is one value, and each of the likeliest tokens beside it is another."""
MAX_TOKENS_IN_ALL = 2**24
"""The most tokens in a request, over all choices. Each choice counts its prompt again."""
_GREEDY_BELOW = 1e-5
_LEAST_TOP_P = 1e-9
"""Stands for a `top_p` of 0: it keeps only the likeliest token, and is not 0 in float32."""
_CHARACTERS_PER_TOKEN = 8
"""An overestimate for ordinary text, so that a prompt that fits is tokenised only once."""
_ALWAYS_COUNTED = 2**18
"""A text of up to this many characters is counted exactly, however small the context is."""


class InputProcessor:
    """Renders and tokenises prompts, and fills in every default and the seed.

    The engine has no reason to refuse the resulting `Request`. Methods are thread-safe, and raise
    `InvalidRequest`.
    """

    def __init__(
        self,
        checkpoint: "ModelMetadata | TransformersCheckpoint",
        max_model_len: int,
        *,
        needs_hints: bool = False,
    ) -> None:
        """`needs_hints` is for a model with sliding windows or recurrent state."""
        self.tokenizer = checkpoint.tokenizer
        self.max_model_len = max_model_len
        self._vocab_size = checkpoint.vocab_size
        self._defaults = checkpoint.generation
        self._bos = self.tokenizer.encode("", add_special_tokens=True)[:1]
        ends = self._defaults.eos_token_ids
        template = checkpoint.chat_template
        self._fim = None
        if ids := find_fim_tokens(self.tokenizer, self._defaults.fim_token_ids):
            source = template.source if template else ""
            self._fim = FimEncoder(
                self.tokenizer, ids, bos=self._bos, end_ids=ends, template=source
            )
        self.grammars = GrammarPool(self.tokenizer, ends)
        self._chats = None
        if template:
            self._chats = ChatPrompter(template, self.tokenizer, ends, needs_hints=needs_hints)

    def tokenize(
        self, text: str, *, add_special_tokens: bool = True, field: str = "prompt"
    ) -> list[int]:
        """Accepts text of any length. `field` is the name that an error gives."""
        if not isinstance(text, str):
            raise refusal(field, "be a string", text)
        ids = self.tokenizer.encode(well_formed(text), add_special_tokens=add_special_tokens)
        # Text that has been through a chat template already begins with BOS.
        if add_special_tokens and self._bos and ids[:2] == self._bos * 2:
            del ids[0]
        return ids

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(self._token_ids(ids, "tokens"))

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        tool_options: ToolOptions | None = None,
        tenant: str | None = None,
    ) -> ChatPrompt:
        """Only the template writes control tokens. Any in the messages' text stay text.

        Given a `tenant`, it tokenises only what that tenant's recent chats did not have.
        """
        if self._chats is None:
            raise InvalidRequest(
                "this model has no chat template; send a plain prompt, or choose an "
                "instruction-tuned model",
                "messages",
            )
        chat = Conversation(
            self._chats.conventions,
            messages,
            [tool.render() for tool in tool_options.offered] if tool_options else [],
            template_kwargs or {},
            self._chats.conventions.format,
            add_generation_prompt and not continue_final_message,
            continue_final_message,
        ).checked()
        rendered = self._chats.render(chat)
        self.refuse_huge(rendered.text, "messages")
        return self._chats.prompt(chat, rendered, tool_options, tenant)

    def fim_encoder(self, field: str) -> FimEncoder:
        """`field` is what asks for the middle to be filled in."""
        if self._fim is None:
            raise InvalidRequest(
                f"{field} is not supported by this model, which has no tokens for filling in the "
                "middle; choose a model that was trained for it, such as Qwen2.5-Coder or Granite",
                field,
            )
        return self._fim

    def requests(
        self, prompt: str | Sequence[int] | ChatPrompt, params: SamplingParams, urgency: Urgency
    ) -> list[Request]:
        """One request for each of `params.n`."""
        chat = prompt if isinstance(prompt, ChatPrompt) else None
        field = "messages" if chat else "prompt"
        if isinstance(prompt, str):
            prompt = self.tokenize_prompt(prompt, field, add_special_tokens=True)
        tokens = self._token_ids(chat.tokens if chat else prompt, field)
        max_tokens = self._max_tokens(len(tokens), params, field)
        sampling = self._sampling(params)
        stop_token_ids = frozenset(self._token_ids(params.stop_token_ids or (), "stop_token_ids"))
        matcher = self.grammars.matcher(chat, params.structured_outputs, urgency)
        if matcher or not params.ignore_eos:
            stop_token_ids |= self._defaults.eos_token_ids
        continues_text = not chat or chat.is_prefilled or params.structured_outputs is not None
        return [
            Request(
                id=secrets.token_hex(12),
                prompt=tokens,
                sampling=replace(sampling, seed=_choice_seed(sampling.seed, choice)),
                max_tokens=max_tokens,
                urgency=urgency,
                stop=tuple(params.stop or ()),
                stop_token_ids=stop_token_ids,
                logprobs=params.logprobs,
                prompt_logprobs=params.prompt_logprobs,
                continues_text=continues_text,
                chat=chat,
                hints=chat.hints if chat else NO_HINTS,
                matcher=matcher,
                thinking_budget=self._thinking_budget(chat, params.thinking_token_budget),
            )
            for choice in range(params.n)
        ]

    def tokenize_prompt(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        self.refuse_huge(text, field)
        return self.tokenize(text, add_special_tokens=add_special_tokens, field=field)

    def refuse_huge(self, text: str, field: str) -> None:
        """Refuses a huge text from its beginning alone, at a cost bounded by the context."""
        # A cut changes only the tokens near it, so a prefix this long proves the point.
        limit = 2 * self.max_model_len + 256
        size = _CHARACTERS_PER_TOKEN * limit
        while max(size, _ALWAYS_COUNTED) < len(text):
            if (count := len(self.tokenize(text[:size], field=field))) > limit:
                raise self._too_long(field, count * len(text) // size, f"more than {limit}")
            size *= 2

    def _thinking_budget(
        self, chat: ChatPrompt | None, tokens: int | None
    ) -> ThinkingBudget | None:
        if tokens is None or not chat or chat.thinking.state is ThinkingState.NEVER:
            return None
        return ThinkingBudget(tokens, chat.thinking, self.tokenizer)

    def _token_ids(self, ids: object, field: str) -> list[int]:
        if not isinstance(ids, Collection) or isinstance(ids, str | bytes | Mapping):
            kinds = "a string or a list" if field == "prompt" else "a list"
            raise refusal(field, f"be {kinds} of token ids", ids)
        for token in ids:
            if not (is_whole_number(token) and 0 <= token < self._vocab_size):
                raise refusal(field, f"hold token ids from 0 to {self._vocab_size - 1}", token)
        return list(map(int, ids))

    def _max_tokens(self, prompt_len: int, params: SamplingParams, field: str) -> int:
        """`max_tokens` is a ceiling, so one that the context cannot hold is the same as none."""
        if not prompt_len:
            raise InvalidRequest(f"{field} must have at least 1 token; got none", field)
        asked, room = params.max_tokens, self.max_model_len - prompt_len
        if room < 0 or (room == 0 and asked != 0):
            raise self._too_long(field, prompt_len, str(prompt_len))
        if asked is None or asked > room:
            asked = min(room, _most_within_totals(params, prompt_len))
        _check_choices(params, prompt_len, asked)
        return asked

    def _too_long(self, field: str, prompt_tokens: int, count: str) -> ContextLengthExceeded:
        # LangChain looks for the words before the colon, and LiteLLM for those after it.
        message = (
            f"{field} with a reply exceeds the context window: this model's maximum context length "
            f"is {self.max_model_len} tokens; got {count} tokens"
        )
        return ContextLengthExceeded(message, field, prompt_tokens, self.max_model_len)

    def _sampling(self, params: SamplingParams) -> Sampling:
        logit_bias = params.logit_bias or {}
        self._token_ids(logit_bias.keys(), "logit_bias")
        defaults = self._defaults
        temperature = _given(params.temperature, defaults.temperature)
        top_k = _given(params.top_k, defaults.top_k)
        return Sampling(
            seed=_given(params.seed, secrets.randbits(63)),
            temperature=0.0 if temperature < _GREEDY_BELOW else temperature,
            top_k=top_k if 0 < top_k < self.tokenizer.num_tokens else 0,
            top_p=max(_given(params.top_p, defaults.top_p), _LEAST_TOP_P),
            min_p=_given(params.min_p, defaults.min_p),
            repetition_penalty=_given(params.repetition_penalty, defaults.repetition_penalty),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=logit_bias,
        )


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def _choice_seed(seed: int, choice: int) -> int:
    """A hash, since with `seed + choice` neighbouring seeds would share most of their replies."""
    return int.from_bytes(blake2b(b"%d %d" % (seed, choice), digest_size=7).digest())


def _most_within_totals(params: SamplingParams, prompt_len: int) -> int:
    """The longest reply that keeps one prompt's choices within the limits, and at least 1."""
    most = MAX_TOKENS_IN_ALL // params.n - prompt_len
    if each := _values_each(params.logprobs):
        scored = prompt_len * _values_each(params.prompt_logprobs)
        most = min(most, (MAX_LOGPROB_VALUES // params.n - scored) // each)
    return max(most, 1)


def _check_choices(params: SamplingParams, prompt_len: int, max_tokens: int) -> None:
    scored = prompt_len * _values_each(params.prompt_logprobs)
    values = scored + max_tokens * _values_each(params.logprobs)
    field = "prompt_logprobs" if scored else "logprobs"
    _check_totals(params.n * (prompt_len + max_tokens), params.n * values, field)


def check_together(requests: Sequence[Request]) -> None:
    """Refuses the choices of several prompts if they are too large for one reply."""
    drawn = sum(request.max_tokens * _values_each(request.logprobs) for request in requests)
    tokens = sum(len(request.prompt) + request.max_tokens for request in requests)
    _check_totals(tokens, prompt_logprob_values(requests) + drawn, "logprobs")


def prompt_logprob_values(requests: Sequence[Request]) -> int:
    return sum(len(request.prompt) * _values_each(request.prompt_logprobs) for request in requests)


def _values_each(top: int | None) -> int:
    return 0 if top is None else top + 1


def _check_totals(tokens: int, values: int, field: str) -> None:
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
