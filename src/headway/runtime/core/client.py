"""The client that every driver and worker has."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, islice
from operator import methodcaller
from typing import Any, NoReturn

import cloudpickle

from headway.exceptions import (
    ActorAlreadyExistsError,
    GetTimeoutError,
    InvalidRequest,
    RaySystemError,
)
from headway.runtime.backend import Arguments, RemoteCode, Returns, Waitable
from headway.runtime.core.actor_caller import ActorCaller, OutgoingCall
from headway.runtime.core.objects import ObjectStore, ObjectTable, Ref
from headway.runtime.core.streams import RefStream, StreamTable
from headway.runtime.core.waits import WaitManager
from headway.runtime.loop import Loop
from headway.runtime.options import MethodOptions, TaskOptions, retried_classes
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import Route
from headway.runtime.rpc.links import MessageLink, Transport
from headway.runtime.rpc.messages import STREAMING, CallOptions, TaskSpec
from headway.runtime.rpc.protocols import ACTOR_CALLER, COORDINATOR
from headway.runtime.rpc.serialization import SerializedError, unpack
from headway.runtime.scope import PendingIds, TaskScope, current_scope
from headway.scheduling.slots import CONTROL
from headway.telemetry import tracing
from headway.urgency import Urgency

ID_BITS = 48
"""An object's id is its creator's peer id, followed by a counter of this many bits."""

_is_ready = methodcaller("_is_ready")
_GONE = "the runtime has been shut down, or the program that started it has ended"


class CallerHandlers:
    """Implements `ActorCallerMessages`."""

    def __init__(self, calls: ActorCaller, streams: StreamTable) -> None:
        self.reply = calls.on_reply
        self.stream_item = streams.on_stream_item
        self.post = calls.on_post
        self.undelivered = calls.on_undelivered


class CoreClient:
    """The part of a `RuntimeBackend` that both backends share, like Ray's core worker.

    `objects` holds this process's refs, `calls` sends its calls to actors, `waits` blocks on refs,
    and `streams` collects what generators yield. A subclass submits tasks and creates actors.
    """

    refill_seconds: float
    """About how long a caller takes to receive a reply and send its next call."""
    starvation: tuple[float, float]
    """The seconds and the share. A worker has them, for the mailbox of the actor it may host."""

    def __init__(
        self,
        loop: Loop,
        link: MessageLink,
        transport: Transport,
        store: ObjectStore,
        address: str,
        peer_id: int,
    ) -> None:
        self.address = address  # the runtime's
        self.loop = loop
        self.link = link  # to the coordinator
        self.coordinator = COORDINATOR.stub(link.send)
        self.transport = transport
        self.objects = ObjectTable(loop, self.coordinator, store, address, peer_id << ID_BITS)
        self.calls = ActorCaller(self.objects, transport, peer_id)
        self.waits = WaitManager(self.objects, self.calls)
        self.streams = StreamTable(self.objects, self.calls, self.waits)
        self.calls.handlers = ACTOR_CALLER.handlers(CallerHandlers(self.calls, self.streams))
        loop.when_broken = lambda error: self.coordinator_lost(f"the runtime failed: {error!r}")
        self.has_printed = False
        """Whether output has gone to the coordinator that the next reply must not overtake."""
        self.when_dismissed: Callable[[], None] | None = None
        """Makes the actor that this process hosts exit. Call it with the loop's lock held."""
        self.end_own_actor: Callable[[], None] | None = None
        self.running_calls: Mapping[int, Any] = {}
        """In an actor: the `IncomingCall`s that it is running, by id."""
        self._lost_because: str | None = None  # why the coordinator is gone
        self._specs: dict[int, tuple[TaskOptions, TaskSpec]] = {}  # by the options' identity

    def put(self, value: object) -> ObjectRef:
        packed = self.objects.pack(value, "the value")
        with self.loop:
            self._require_coordinator()
            return self.objects.put(packed)

    def get(self, refs: Sequence[ObjectRef], timeout: float | None) -> list[Any]:
        wanted = list(map(self.objects.local_ref, refs))
        position, failures_seen, failed = 0, -1, None

        def can_return() -> bool:  # with every value, or with the first error
            nonlocal position, failures_seen, failed
            while position < len(wanted) and wanted[position].value is not None:
                position += 1
            if position < len(wanted) > 1 and failures_seen != self.objects.failures:
                failures_seen = self.objects.failures
                failed = next((ref for ref in wanted if type(ref.value) is SerializedError), None)
            return position == len(wanted) or failed is not None

        if not (can_return() or self.waits.block(wanted, can_return, timeout)):
            raise GetTimeoutError(f"the values were not ready within {timeout} s")
        return [unpack(ref.value) for ref in ([failed] if failed else wanted)]  # type: ignore[arg-type]

    def wait(self, refs: Sequence[Waitable], count: int, timeout: float | None) -> list[Waitable]:
        if len(ready := list(islice(filter(_is_ready, refs), count))) == count:
            return ready
        wanted = [r if isinstance(r, RefStream) else self.objects.local_ref(r) for r in refs]
        look_again_at = 0  # counting the ready refs is slow, so wait until enough have settled

        def enough() -> bool:
            nonlocal look_again_at
            if self.objects.settled < look_again_at:
                return False
            short = count - sum(map(_is_ready, wanted))
            look_again_at = self.objects.settled + short
            return short <= 0

        awaited = [r.end if isinstance(r, RefStream) else r for r in wanted]
        self.waits.block(awaited, enough, timeout)
        return list(islice(compress(refs, map(_is_ready, wanted)), count))

    def when_ready(self, ref: Ref, callback: Callable[[], None]) -> None:
        with self.loop:
            ref = self.objects.local_ref(ref)
            self.objects.when_ready(ref, self.waits.watch(ref, callback))

    def subscribe(self, ref: Ref, callback: Callable[[], None]) -> None:
        with self.loop:
            self.objects.when_ready(ref, partial(self.loop.soon, callback))

    def cancel(self, ref: Waitable, *, force: bool, recursive: bool) -> None:
        target = ref.end if isinstance(ref, RefStream) else self.objects.local_ref(ref)
        with self.loop:
            if force and target.id in self.calls.unfinished:
                raise InvalidRequest("force cannot cancel an actor's call; use kill", "force")
            if not self.calls.cancel(target.id, recursive) and target.shared:
                self.coordinator.cancel(target.id, force, recursive)

    def cancel_submitted(self, scope: TaskScope) -> None:
        """Cancels all that a task or a call has submitted. Hold the loop's lock."""
        for id in list(scope.submitted or ()):
            if not self.calls.cancel(id, True):
                self.coordinator.cancel(id, False, True)

    def call(
        self, target: ObjectRef | Route, method: str, arguments: Arguments, options: MethodOptions
    ) -> Returns:
        """Calls an actor, or else whichever actor a route will choose."""
        urgency, returns = options.urgency(), _return_count(options.num_returns)
        actor = self.objects.local_ref(target) if type(target) is Ref else None
        route: Any = None if actor else target
        is_message = not actor or urgency.priority == CONTROL
        packed, inputs = self.objects.pack_arguments(arguments, method, is_message)
        with self.loop:
            outputs = self._new_outputs(returns, urgency, shared=False)
            result = self._as_returned(outputs, returns, routed=not actor)
            if inputs and urgency.is_set:
                self.waits.donate(inputs, urgency.priority)
            id, retries, hashes = outputs[0].id, options.max_task_retries, options.prefix_hashes
            call = OutgoingCall(
                id, method, packed, inputs, returns, outputs, urgency, retries, route, hashes
            )
            if options.concurrency_group or options.retry_exceptions:
                retry_on = None if returns == STREAMING else _retry_on(options)
                call.options = CallOptions(options.concurrency_group, retry_on, retries)
            if route and (scope := current_scope.get()) and scope.delays and scope.delays.is_wanted:
                call.delays = scope.delays
            self.calls.submit(call, actor, in_order=options.in_order)
            return result

    def held_actor(self, id: int) -> ObjectRef | None:
        with self.loop:
            return self.objects.find(id)

    def exit(self, *, for_good: bool = False) -> NoReturn:
        """Ends a worker's process, once its output and its actor calls are out. `for_good` leaves
        that to the coordinator, which would otherwise take it for a crash."""
        tracing.flush()
        sys.stdout.flush()
        sys.stderr.flush()
        calls = self.calls.unfinished.values()
        self.loop.wait(
            lambda: self.link.is_drained() and all(c.urgency.priority == CONTROL for c in calls)
        )
        if for_good:
            with self.loop:
                self.coordinator.actor_exited()
            self.loop.wait(lambda: False)
        os._exit(0)

    def abandon(self) -> None:
        self.loop.abandon()

    def coordinator_lost(self, cause: str = _GONE) -> None:
        self._lost_because = cause
        self.calls.fail_all(error := SerializedError.of(RaySystemError(cause)))
        self.objects.fail_all(error)
        self.loop.notify()

    def _new_outputs(self, returns: int, urgency: Urgency, *, shared: bool) -> list[Ref]:
        """Makes the refs for the results of new work, which the current task may cancel later."""
        if self._lost_because:
            raise RaySystemError(self._lost_because)
        if returns <= 1:
            outputs = [self.objects.new(urgency.priority, shared=shared)]
        else:
            outputs = [self.objects.new(urgency.priority, shared=shared) for _ in range(returns)]
        if (scope := current_scope.get()) and urgency.priority != CONTROL:
            if scope.submitted is None:
                scope.submitted = PendingIds()
            scope.submitted.add([outputs[0].id], self.waits.is_pending)
        return outputs

    def _as_returned(self, outputs: list[Ref], returns: int, *, routed: bool) -> Returns:
        """What `.remote()` returns: a ref, a list of refs or a generator of refs."""
        if returns == STREAMING:
            return self.streams.open(outputs[0], routed=routed)
        return outputs[0] if returns == 1 else list(outputs)

    def _store_code(self, code: RemoteCode) -> Ref:
        """Stores a function or a class as an object, which is freed once nothing can run it."""
        if code.stored is None or code.stored.table is not self.objects:
            packed = self.objects.pack(code.target, f"{code.name} or what it refers to")
            with self.loop:
                code.stored = self.objects.put(packed)
                self.objects.share(code.stored)
        stored: Ref = code.stored
        return stored

    def _task_spec(self, code: RemoteCode, options: TaskOptions) -> TaskSpec:
        if known := self._specs.get(id(options)):
            return known[1]
        spec = TaskSpec(
            name=options.name or code.name,
            demand=options.demand,
            returns=_return_count(options.num_returns),
            max_retries=options.max_retries,
            retry_on=_retry_on(options),
            max_calls=int(options.num_gpus > 0) if options.max_calls is None else options.max_calls,
            time_limit=options.time_limit,
        )
        if len(self._specs) > 256:
            self._specs.clear()
        self._specs[id(options)] = options, spec
        return spec

    def _require_coordinator(self) -> None:
        if self._lost_because:
            raise RaySystemError(self._lost_because)


def _retry_on(options: TaskOptions | MethodOptions) -> bytes | None:
    classes = retried_classes(options)
    return cloudpickle.dumps(classes) if classes else None


def _return_count(num_returns: int | str) -> int:
    return num_returns if isinstance(num_returns, int) else STREAMING


def name_taken(name: str | None) -> ActorAlreadyExistsError:
    return ActorAlreadyExistsError(
        f"an actor is already named {name!r}; use headway.get_actor, or pass get_if_exists=True",
        "name",
    )
