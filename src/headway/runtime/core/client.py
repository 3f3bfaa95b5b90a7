"""A runtime as one process uses it."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import cloudpickle

from headway.exceptions import GetTimeoutError, InvalidRequest, RaySystemError
from headway.runtime.backend import Arguments, RemoteCode, Returns, Waitable
from headway.runtime.core.actor_caller import Calls, OutgoingCall
from headway.runtime.core.objects import ObjectStore, ObjectTable, Ref
from headway.runtime.core.streams import RefStream, StreamTable
from headway.runtime.core.waits import Waits
from headway.runtime.loop import Loop
from headway.runtime.options import MethodOptions, TaskOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import Route
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import Handlers, MessageLink, Transport, handlers
from headway.runtime.rpc.messages import STREAMING, TaskSpec
from headway.runtime.rpc.serialization import SerializedError
from headway.runtime.scope import TaskScope, Trail, current_scope
from headway.scheduling.slots import CONTROL
from headway.telemetry import tracing
from headway.urgency import Urgency

ID_BITS = 48
"""An id is its maker's peer id followed by a count of this many bits."""

_GONE = "the runtime has been shut down, or the program that started it has ended"


class CoreClient:
    """The part of `Backend` that does not depend on where processes run."""

    refill_seconds: float
    """Enough for a caller to hear of an answer and send its next call."""

    def __init__(
        self,
        loop: Loop,
        own_handlers: Handlers,
        hub: MessageLink,
        transport: Transport,
        store: ObjectStore,
        address: str,
        peer_id: int,
    ) -> None:
        """The hub's messages go to `own_handlers`, which this fills in."""
        self.address = address
        self.loop = loop
        self.handlers = own_handlers
        self.hub = hub
        self.transport = transport
        self.objects = ObjectTable(loop, hub, store, address, peer_id << ID_BITS)
        self.calls = Calls(loop, hub, transport, self.objects, peer_id, self.handlers)
        self.waits = Waits(loop, self.hub, self.objects, self.calls)
        self._streams = StreamTable(loop, self.objects, self.calls, self.waits)
        self.handlers |= handlers(self, self.objects, self.calls, self.waits, self._streams)
        loop.when_broken = lambda error: self.coordinator_lost(f"the runtime failed: {error!r}")
        self.has_printed = False
        """Whether output has gone to the hub that an actor's next reply must not overtake."""
        self._gone = _GONE
        self._connected = True
        self._specs: dict[int, tuple[TaskOptions, TaskSpec]] = {}  # by the options' identity

    def put(self, value: object) -> ObjectRef:
        packed = self.objects.pack_or_explain(value, "the value")
        with self.loop:
            self._require_hub()
            return self.objects.put(packed)

    def get(self, refs: Sequence[ObjectRef], timeout: float | None) -> list[Any]:
        wanted = list(map(self.objects.own, refs))
        position = 0

        def settled() -> bool:
            nonlocal position
            while position < len(wanted) and (value := wanted[position].value) is not None:
                if type(value) is SerializedError:
                    return True
                position += 1
            return position == len(wanted)

        if not (settled() or self.waits.block(wanted, settled, timeout)):
            raise GetTimeoutError(f"the values were not ready within {timeout} s")
        return [serialization.unpack(ref.value) for ref in wanted]  # type: ignore[arg-type]

    def wait(self, refs: Sequence[Waitable], count: int, timeout: float | None) -> list[Waitable]:
        wanted = [ref if isinstance(ref, RefStream) else self.objects.own(ref) for ref in refs]
        look_again_at = 0

        def enough() -> bool:
            nonlocal look_again_at
            if self.objects.settled < look_again_at:
                return False
            short = count - sum(map(_is_ready, wanted))
            look_again_at = self.objects.settled + short
            return short <= 0

        if not enough():
            look_again_at = 0
            self.waits.block(
                [r.end if isinstance(r, RefStream) else r for r in wanted], enough, timeout
            )
        return [ref for ref, own in zip(refs, wanted, strict=True) if _is_ready(own)]

    def when_ready(self, ref: Ref, callback: Callable[[], None]) -> None:
        with self.loop:
            ref = self.objects.own(ref)
            self.objects.when_ready(ref, self.waits.watch(ref, callback))

    def subscribe(self, ref: Ref, callback: Callable[[], None]) -> None:
        with self.loop:
            self.objects.when_ready(ref, partial(self.loop.soon, callback))

    def cancel(self, ref: Waitable, *, force: bool, recursive: bool) -> None:
        target = ref.end if isinstance(ref, RefStream) else self.objects.own(ref)
        with self.loop:
            if force and target.id in self.calls.unfinished:
                raise InvalidRequest("force cannot cancel an actor's call; use kill", "force")
            if not self.on_cancel_call(target.id, recursive) and target.shared:
                self.hub.send("cancel", target.id, force, recursive)

    def cancel_submitted(self, scope: TaskScope) -> None:
        """Hold the loop's lock."""
        for id in list(scope.submitted or ()):
            if not self.on_cancel_call(id, True):
                self.hub.send("cancel", id, False, True)

    def call(
        self, target: ObjectRef | Route, method: str, arguments: Arguments, options: MethodOptions
    ) -> Returns:
        urgency, returns = options.urgency(), _count(options.num_returns)
        actor = self.objects.own(target) if type(target) is Ref else None
        route: Any = None if actor else target
        is_message = not actor or urgency.priority == CONTROL
        packed, inputs = self.objects.pack_arguments(arguments, method, is_message)
        with self.loop:
            outputs = self._outputs(returns, urgency, shared=False)
            result = self._returns(outputs, returns, routed=not actor)
            if inputs and urgency.is_set:
                self.waits.donate(inputs, urgency.priority)
            id, retries = outputs[0].id, options.max_task_retries
            call = OutgoingCall(
                id,
                method,
                packed,
                inputs,
                returns,
                outputs,
                urgency,
                retries,
                route,
                options.prefix_hashes,
            )
            if route and (scope := current_scope.get()) and scope.delays and scope.delays.is_wanted:
                call.delays = scope.delays
            self.calls.submit(call, actor)
            return result

    @contextmanager
    def exiting(self) -> Iterator[None]:
        """Ends a worker's process after the block, once nobody is left waiting for it."""
        try:
            yield
        finally:
            tracing.flush()
            sys.stdout.flush()
            sys.stderr.flush()
            calls = self.calls.unfinished.values()
            self.loop.wait(
                lambda: self.hub.is_drained() and all(c.urgency.priority == CONTROL for c in calls)
            )
            os._exit(0)

    def coordinator_lost(self, cause: str = _GONE) -> None:
        self._connected, self._gone = False, cause
        self.calls.fail_all(error := SerializedError.of(RaySystemError(cause)))
        self.objects.fail_all(error)
        self.loop.notify()

    def on_cancel_call(self, object_id: int, recursive: bool) -> bool:
        if call := self.calls.unfinished.get(object_id):
            self.calls.cancel(call, recursive)
        return call is not None

    def _outputs(self, returns: int, urgency: Urgency, *, shared: bool) -> list[Ref]:
        if not self._connected:
            raise RaySystemError(self._gone)
        if returns <= 1:
            outputs = [self.objects.new(urgency.priority, shared=shared)]
        else:
            outputs = [self.objects.new(urgency.priority, shared=shared) for _ in range(returns)]
        if (scope := current_scope.get()) and urgency.priority != CONTROL:
            if scope.submitted is None:
                scope.submitted = Trail()
            scope.submitted.add([outputs[0].id], self.waits.is_pending)
        return outputs

    def _returns(self, outputs: list[Ref], returns: int, *, routed: bool) -> Returns:
        if returns == STREAMING:
            return self._streams.open(outputs[0], routed=routed)
        return outputs[0] if returns == 1 else list(outputs)

    def _export(self, code: RemoteCode) -> Ref:
        """Code is an object like any other, so it is freed when nothing can run it again."""
        if code.exported is None or code.exported.table is not self.objects:
            packed = self.objects.pack_or_explain(code.target, f"{code.name} or what it refers to")
            with self.loop:
                code.exported = self.objects.put(packed)
                self.objects.share(code.exported)
        exported: Ref = code.exported
        return exported

    def _task_spec(self, code: RemoteCode, options: TaskOptions) -> TaskSpec:
        if known := self._specs.get(id(options)):
            return known[1]
        retry_on = options.retry_exceptions
        classes = (Exception,) if retry_on is True else tuple(retry_on or ())
        spec = TaskSpec(
            name=options.name or code.name,
            demand=options.demand,
            returns=_count(options.num_returns),
            max_retries=options.max_retries,
            retry_on=cloudpickle.dumps(classes) if classes else None,
            max_calls=int(options.num_gpus > 0) if options.max_calls is None else options.max_calls,
            time_limit=options.time_limit,
        )
        if len(self._specs) > 256:
            self._specs.clear()
        self._specs[id(options)] = options, spec
        return spec

    def _require_hub(self) -> None:
        if not self._connected:
            raise RaySystemError(self._gone)


def _is_ready(ref: Ref | RefStream) -> bool:
    return ref.value is not None if type(ref) is Ref else cast(RefStream, ref).is_ready


def _count(num_returns: int | str) -> int:
    return num_returns if isinstance(num_returns, int) else STREAMING


def name_taken(name: str | None) -> InvalidRequest:
    return InvalidRequest(
        f"an actor is already named {name!r}; use headway.get_actor, or pass get_if_exists=True",
        "name",
    )
