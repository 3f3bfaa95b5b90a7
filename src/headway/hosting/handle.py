"""The part of a model that its callers and the controller load: its traits, and its handle.

It imports neither an engine nor pydantic.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from itertools import islice
from typing import Any

from headway.deployments.routing.handle import (
    DeploymentHandle,
    DeploymentResponse,
    DeploymentResponseGenerator,
)
from headway.deployments.specs import DeploymentTraits, Metadata
from headway.exceptions import DeploymentFailedError, ReplicaDiedError
from headway.protocols.billing_header import without_billing_header
from headway.runtime.backend import Arguments
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.scheduling.routing.affinity import MAX_PREFIX_HASHES, PrefixHashes, hash_prefixes
from headway.urgency import adopt_urgency

MAX_ATTEMPTS = 5
"""How many replicas may die under one request before that request is taken for the cause."""
_MAX_PARTS = 8
"""Of one message's content, for routing."""


class ModelHandle(DeploymentHandle):
    """Sends a request to a replica that has its prompt cached, and resumes its streams.

    Its own methods have underscores, since every other name stands for a remote method.
    """

    def _submit(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        body = {**args[0], **kwargs} if args and type(args[0]) is dict else kwargs
        if self._options.num_returns == 1:
            return self._submit_unary(self._method, body, (args, kwargs))
        # Stored now, since the caller may change its arguments before a later attempt.
        put = self._cache().backend.put
        args = tuple(each if isinstance(each, ObjectRef) else put(each) for each in args)
        kwargs = {k: v if isinstance(v, ObjectRef) else put(v) for k, v in kwargs.items()}
        return self._submit_stream(self._method, body, (args, kwargs), as_events=False)

    def _submit_unary(self, method: str, body: Mapping[str, object], arguments: Arguments) -> Any:
        """`body` is the request that the arguments hold, and is used only for routing."""
        options = self._options
        if hashes := self._prefix_hashes(body):
            options = replace(options, prefix_hashes=hashes)
        return DeploymentResponse(self._call(method, arguments, options))

    def _submit_stream(
        self, method: str, body: Mapping[str, object], arguments: Arguments, *, as_events: bool
    ) -> "ModelStream":
        """Calls `ModelHost.stream`. Every attempt has the first one's urgency."""
        context, (args, kwargs) = copy_context(), arguments  # another task may read by then
        context.run(adopt_urgency, self._options.urgency())
        options = MethodOptions(num_returns="streaming", prefix_hashes=self._prefix_hashes(body))
        return ModelStream(
            lambda records: context.run(
                self._call, "_stream", ((method, records, as_events, *args), kwargs), options
            )
        )

    def _prefix_hashes(self, body: Mapping[str, object]) -> PrefixHashes:
        router = self._cache().router(self._key)
        return hash_prefixes(prompt_parts(body)) if router.has_several_replicas else ()


class ModelStream(DeploymentResponseGenerator):
    """If its replica dies, it sends another the resume records of the steps that it has read."""

    def __init__(self, start: Callable[[list[Any]], ObjectRefGenerator]) -> None:
        self._start = start
        self._records: list[Any] = []
        self._chunks = deque[Any]()
        self._deaths = 0  # since the last step
        super().__init__(start([]))

    async def next_step(self) -> Any:
        """One step's chunks, as dicts or as the bytes of events. None at the end."""
        while True:
            try:
                return self._accept(*await super().__anext__())
            except StopAsyncIteration:
                return None
            except ReplicaDiedError as error:
                self._resume(error)

    def __next__(self) -> Any:
        while not self._chunks:
            try:
                self._chunks += self._accept(*super().__next__())
            except ReplicaDiedError as error:
                self._resume(error)
        return self._chunks.popleft()

    async def __anext__(self) -> Any:
        if not self._chunks:
            if (chunks := await self.next_step()) is None:
                raise StopAsyncIteration
            self._chunks += chunks
        return self._chunks.popleft()

    def _accept(self, chunks: Any, record: object) -> Any:
        self._records.append(record)
        self._deaths = 0
        return chunks

    def _resume(self, error: ReplicaDiedError) -> None:
        self._deaths += 1
        if self._deaths >= MAX_ATTEMPTS:
            raise error
        self._refs = self._start(self._records)


def prompt_parts(body: Mapping[str, object]) -> Iterator[Sequence[Hashable]]:
    """A request's texts or token ids. The body is still unchecked, so wrong types are skipped."""
    body = without_billing_header(body)
    messages, prompt = body.get("messages", body.get("input")), body.get("prompt")
    yield from _texts(body.get("system") or body.get("instructions"))
    if isinstance(messages, list):
        for message in islice(messages, MAX_PREFIX_HASHES):
            if isinstance(message, dict):
                yield from _texts(message.get("content"))
    elif "input_prefix" in body:
        yield from _texts(body.get("input_extra"))
        yield from _texts(body["input_prefix"])
    elif isinstance(prompt, str | list) and prompt:
        is_batch = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        yield prompt[0] if is_batch else prompt


def _texts(content: object) -> Iterator[str]:
    for part in content[:_MAX_PARTS] if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            yield text


def check_claims(running: Sequence[Metadata], new: Sequence[Metadata]) -> None:
    """Requests find a model by its name alone, so two models that differ cannot share a name.

    A deployment's `claims` map each of its names to the weights or the upstream behind it.
    """
    taken = {name: holder for each in running for name, holder in each["claims"].items()}
    for name, holder in (claim for each in new for claim in each["claims"].items()):
        if taken.setdefault(name, holder) != holder:
            raise DeploymentFailedError(
                f"{name} would stand for both {taken[name]} and {holder}; rename one of them, "
                "with served_model_name or at its upstream engine"
            )


MODEL_TRAITS = DeploymentTraits(
    is_built_in=True,
    handle_class=ModelHandle,
    max_attempts=MAX_ATTEMPTS,
    has_own_queue=True,
    check_metadata=check_claims,
)
"""Of a model, and of the deployment that stands for an upstream engine."""
