"""Messages both ways within one long call to a `RoutedActor`, where a call each is too slow.

The messages have no urgency, reply or task of their own, and arrive in order while the call lasts.
Receivers run under the loop's lock, on any thread, and must not block.
"""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, cast

from headway.runtime.backend import RuntimeBackend
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import DUPLEX
from headway.runtime.scope import current_scope
from headway.runtime.session import current_backend
from headway.urgency import DEFAULT_URGENCY, Urgency

P = ParamSpec("P")
Receiver = Callable[[Any], object]


class _DefaultUrgencyOptions(MethodOptions):
    def urgency(self) -> Urgency:
        return DEFAULT_URGENCY


class DuplexStream:
    """The caller's end. Make it on an event loop, and await `first_message` before posting."""

    def __init__(
        self,
        actor: ObjectRef,
        receiver: Receiver,
        method: Callable[Concatenate[Any, P], object],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self._backend = backend = current_backend()
        self._first: list[Any] = []
        self._has_answered, events = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            events.call_soon_threadsafe(self._has_answered.set)

        def receive(payload: bytes) -> None:
            if self._first:
                receiver(pickle.loads(payload))
            else:
                self._first.append(pickle.loads(payload))
                wake()

        with backend.loop:
            name, options = DUPLEX + method.__name__, _DefaultUrgencyOptions()
            self.call = cast(ObjectRef, backend.call(actor, name, (args, kwargs), options))
            backend.calls.listen(self.call, receive)
        backend.subscribe(self.call, wake)

    async def first_message(self) -> Any:
        """The actor's first message. If the call ends without one, its result or its error."""
        await self._has_answered.wait()
        return self._first[0] if self._first else await self.call

    def post(self, message: object) -> None:
        _post(self._backend, self.call, message)

    def close(self) -> None:
        self._backend.cancel(self.call, force=False, recursive=True)


def accept(receiver: Receiver) -> Callable[[object], None]:
    """The actor's end, in the call that a `DuplexStream` made. Returns a thread-safe `post`."""
    scope = current_scope.get()
    post = scope and scope.post
    if not (scope and post):
        raise RuntimeError("only a call that a DuplexStream made can accept one")
    listen(receiver)
    return lambda message: post(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def listen(receiver: Receiver) -> None:
    """Receives what the caller of the current call posts. A streaming call answers by yielding."""
    scope = current_scope.get()
    assert scope
    scope.when_posted = lambda payload: receiver(pickle.loads(payload))


def post(call: ObjectRef, message: object) -> None:
    """Sends a message to a call of this process's. It is lost unless the call listens by then."""
    _post(current_backend(), call, message)


def _post(backend: RuntimeBackend, call: ObjectRef, message: object) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    with backend.loop:
        backend.calls.post(call, payload)
