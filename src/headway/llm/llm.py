"""`LLM`: a language model in this process, with no server."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.history import Message
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.engine.params import SamplingParams
from headway.exceptions import InvalidRequest
from headway.llm.engine import Engine, EngineDriver
from headway.llm.outputs import OutputBuilder, RequestOutput
from headway.urgency import Priority, Urgency, current_urgency
from headway.validation.values import is_whole_number, refusal

Prompt = str | Sequence[int]
Messages = Sequence[Message]
Params = SamplingParams | Sequence[SamplingParams] | None

PROGRESS_DELAY = 2.0
"""Seconds of work before a progress bar appears."""
_progress_bar = partial(tqdm, unit="reply", delay=PROGRESS_DELAY, miniters=0)


class LLM:
    """Loads a hub name, a folder or a GGUF file. `options` are `headway serve`'s model flags.

    Any number of threads may call it at once, and they share batches. `priority`, `timeout` (in
    seconds) and `tenant` default to those of the enclosing `headway.urgency` block. Without
    `sampling_params`, a reply runs to its end with the checkpoint's defaults.

    A bad argument raises `InvalidRequest` before any work starts. A passed deadline raises
    `DeadlineExceeded` and ends the whole call.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        known = [field.name for field in fields(EngineOptions)]
        if unknown := sorted(options.keys() - known):
            raise InvalidRequest(
                f"LLM has no option {unknown[0]}; it has {', '.join(known)}", unknown[0]
            )
        loaded = load(model, EngineOptions(**options))
        self._input_processor = loaded.input_processor
        self._driver = EngineDriver(loaded.core)
        self.engine = Engine(self._input_processor, self._driver)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        priority: Priority | None = None,
        timeout: float | None = None,
        tenant: str | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or many, each text or token ids. Outputs come in their order."""
        urgency = current_urgency().override(priority, timeout=timeout, tenant=tenant)
        items = _as_list(prompts, "prompts")
        if isinstance(prompts, str) or (items and is_whole_number(items[0])):
            items = [prompts]
        return self._complete(items, sampling_params, urgency, use_tqdm=use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        priority: Priority | None = None,
        timeout: float | None = None,
        tenant: str | None = None,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation or many, each a list of {"role": ..., "content": ...}."""
        urgency = current_urgency().override(priority, timeout=timeout, tenant=tenant)
        items = _as_list(messages, "messages")
        if not (items and isinstance(items[0], list | tuple)):
            items = [messages]
        prompts = [
            self._input_processor.chat_prompt(conversation, template_kwargs=chat_template_kwargs)
            for conversation in items
        ]
        return self._complete(prompts, sampling_params, urgency, use_tqdm=use_tqdm)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        priority: Priority | None = None,
        timeout: float | None = None,
        tenant: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields the reply to one prompt or conversation as it is made.

        Each output holds only what is new, for one choice. Leaving early aborts the request.
        """
        urgency = current_urgency().override(priority, timeout=timeout, tenant=tenant)
        given: Any = prompt
        if isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1]):
            given = self._input_processor.chat_prompt(given, template_kwargs=chat_template_kwargs)
        return self._stream(self._builder(given, sampling_params, urgency))

    def _stream(self, builder: OutputBuilder) -> Generator[RequestOutput, None, None]:
        with closing(self._driver.run(builder.requests)) as deltas:
            for delta in deltas:
                builder.add(delta)
                yield builder.increment(delta)

    def _complete(
        self,
        prompts: Sequence[Prompt | ChatPrompt],
        params: Params,
        urgency: Urgency,
        *,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        each = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            rule = f"be one for all prompts or one for each of {len(prompts)}"
            raise refusal("sampling_params", rule, len(each))
        builders = [self._builder(p, s, urgency) for p, s in zip(prompts, each, strict=True)]
        by_request = {request.id: builder for builder in builders for request in builder.requests}
        requests = [request for builder in builders for request in builder.requests]
        progress = _progress_bar(total=len(requests), disable=not use_tqdm)
        with closing(self._driver.run(requests)) as deltas, progress:
            for delta in deltas:
                by_request[delta.request_id].add(delta)
                progress.update(delta.is_last)
        return [builder.output for builder in builders]

    def _builder(
        self, prompt: Prompt | ChatPrompt, params: object, urgency: Urgency
    ) -> OutputBuilder:
        if params is None:
            params = SamplingParams(max_tokens=None)
        if not isinstance(params, SamplingParams):
            raise InvalidRequest(
                f"sampling_params must be SamplingParams; got {params!r:.60}", "sampling_params"
            )
        requests = self._input_processor.requests(prompt, params, urgency)
        return OutputBuilder(prompt, requests, self._input_processor.tokenizer)


def _as_list(items: Any, field: str) -> list[Any]:
    # Listing a dict would quietly take its keys for prompts.
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        raise InvalidRequest(f"{field} must be a list; got {items!r:.60}", field)
    return list(items)
