"""A client's side of remote generators."""

import weakref
from collections.abc import Callable
from typing import NoReturn

from headway.runtime.core.actor_caller import ActorCaller
from headway.runtime.core.objects import ObjectTable, Ref
from headway.runtime.core.waits import WaitManager
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.runtime.routing import STREAM_WINDOW
from headway.runtime.rpc.serialization import SerializedError, Value, unpack
from headway.runtime.scope import Waited
from headway.runtime.session import current_backend


class RefStream(ObjectRefGenerator):
    """The refs that one remote generator yields. `end` gets their number, or the error."""

    def __init__(self, streams: "StreamTable", end: Ref) -> None:
        self.end = end
        self.items: dict[int, Ref] = {}
        self.position = 0
        self._callbacks: list[Callable[[], None]] = []
        self._streams = streams
        self._error_given = False

    def _is_ready(self) -> bool:
        if self.position in self.items or isinstance(self.end.value, SerializedError):
            return True
        # Some items go through the coordinator and some do not, so `end` can overtake them.
        return self.end.value is not None and unpack(self.end.value) <= self.position

    def __next__(self) -> ObjectRef:
        while True:
            if not self._is_ready():
                current_backend().wait([self], 1, None)
            with self._streams.loop:
                if self.position in self.items:
                    self.position += 1
                    self._streams.acknowledge(self)
                    return self.items.pop(self.position - 1)
                if isinstance(self.end.value, SerializedError) and not self._error_given:
                    self._error_given = True
                    return self.end
                if self._is_ready():
                    raise StopIteration

    def next_ready(self) -> bool:
        has_error = isinstance(self.end.value, SerializedError) and not self._error_given
        return self.position in self.items or has_error

    def completed(self) -> ObjectRef:
        return self.end

    def __reduce__(self) -> NoReturn:
        raise TypeError("a generator of refs cannot be sent on; send the refs that it yields")

    def _when_next(self, callback: Callable[[], None]) -> None:
        with self._streams.loop:
            self._callbacks.append(self._streams.waits.watch(self.end, callback))
            self.wake()

    def wake(self) -> None:
        while self._callbacks and self._is_ready():
            self._callbacks.pop()()


class StreamTable:
    """The streams that this process is reading, by the id of their `end`."""

    def __init__(self, objects: ObjectTable, calls: ActorCaller, waits: WaitManager) -> None:
        self.loop = objects.loop
        self.waits = waits
        self._objects = objects
        self._calls = calls
        self._open = weakref.WeakValueDictionary[int, RefStream]()

    def open(self, end: Ref, *, routed: bool) -> RefStream:
        stream = self._open[end.id] = RefStream(self, end)
        stream_id = end.id
        self._objects.when_ready(end, lambda: self._wake(stream_id))
        if routed:  # the generator would otherwise wait for a dropped reader for ever
            weakref.finalize(stream, self._dropped, stream_id).atexit = False
        return stream

    def acknowledge(self, stream: RefStream) -> None:
        if stream.position % (STREAM_WINDOW // 2) == 0:
            call = self._calls.unfinished.get(stream.end.id)
            if call and call.route and (actor := self._calls.actor_of(call)):
                actor.items_read(call.id, stream.position)

    def on_stream_item(
        self, stream_id: int, index: int, shared_id: int | None, value: Value, waited: Waited | None
    ) -> None:
        if waited and (call := self._calls.unfinished.get(stream_id)):
            call.report(waited)
        ref = self._objects.new(shared=shared_id is not None, id=shared_id)
        self._objects.settle(ref, value)
        stream = self._open.get(stream_id)
        if stream and index >= stream.position:  # a retry yields the first items again
            stream.items.setdefault(index, ref)
            stream.wake()

    def _wake(self, stream_id: int) -> None:
        if stream := self._open.get(stream_id):
            stream.wake()

    def _dropped(self, stream_id: int) -> None:
        if stream_id in self._calls.unfinished and not self.loop.closed:
            self.loop.soon(self._calls.cancel, stream_id, True)
            self.loop.waker.wake()
