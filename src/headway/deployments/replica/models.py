"""Loads and unloads a replica's multiplexed models, as `ModelCache` decides."""

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, ClassVar, cast

from headway.deployments.replica.invocation import Invoker
from headway.exceptions import DeadlineExceeded, TaskCancelledError
from headway.runtime.core.client import CoreClient
from headway.runtime.scope import TaskScope, current_scope
from headway.runtime.session import current_backend
from headway.scheduling.model_cache import CachedModel, ModelCache
from headway.urgency import adopt_urgency, current_urgency, has_expired

_RETRY_SECONDS = 1.0
"""How often the waiting loads are checked for one that has starved."""
logger = logging.getLogger("headway.serve")


@dataclass(eq=False, kw_only=True)
class _Model(CachedModel):
    id: str
    context: Context
    """Its first user's, in which it loads."""
    load_ended: asyncio.Event = field(default_factory=asyncio.Event)
    value: Any = None
    error: BaseException | None = None


class _Loader:
    """One `@serve.multiplexed` function's models. A model is in use until the task that asked for
    it ends."""

    def __init__(
        self, load: Callable[[str], Awaitable[Any]], capacity: int, changed: Callable[[], None]
    ) -> None:
        self.models: dict[str, _Model] = {}  # waiting, loading or loaded
        self._load = load
        starvation_seconds, _ = cast(CoreClient, current_backend()).starvation
        self._cache = ModelCache[_Model](capacity, starvation_seconds)
        self._changed = changed
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def get(self, id: str) -> Any:
        user, urgency, now = asyncio.current_task(), current_urgency(), time.monotonic()
        assert user
        if (model := self.models.get(id)) is None:
            if has_expired(urgency):
                raise DeadlineExceeded(f"the deadline passed before {id} began to load")
            model = self.models[id] = _Model(urgency.tenant, now, id=id, context=copy_context())
            self._changed()
        if user not in model.users:
            user.add_done_callback(partial(self._release, model))
        self._cache.use(model, user, urgency.priority, now)
        if not model.load_ended.is_set():
            await self._await_load(model, user, urgency.deadline)
        if model.error is not None:
            raise model.error
        return model.value

    async def unload_all(self) -> None:
        for model in list(self.models.values()):
            await _unload(model)

    async def _await_load(self, model: _Model, user: object, deadline: float | None) -> None:
        def donate(priority: float) -> None:
            if model in self._cache.waiting and priority < model.users.get(user, -inf):
                self._cache.use(model, user, priority, time.monotonic())
                self._start_loads()

        if scope := current_scope.get():
            _on_donation(scope, donate)
        self._start_loads()
        try:
            async with asyncio.timeout(deadline and deadline - time.monotonic()):
                await model.load_ended.wait()
        except BaseException as error:
            self._release(model, user)
            if isinstance(error, TimeoutError):
                raise DeadlineExceeded(f"the deadline passed before {model.id} loaded") from None
            raise

    def _release(self, model: _Model, user: object) -> None:
        if self._cache.release(model, user, time.monotonic()):
            self._forget(model)
        self._start_loads()

    def _forget(self, model: _Model) -> None:
        del self.models[model.id]
        self._changed()

    def _start_loads(self) -> None:
        while load := self._cache.next_load(time.monotonic()):
            model, victim = load
            if victim:
                self._forget(victim)
                if users := victim.users_above(model.priority):  # only a starved load does this
                    self._spawn(_unload_after(users, victim), Context())
                    victim = None
            self._spawn(self._run_load(model, victim), model.context)
        if self._cache.waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._retry)

    def _retry(self) -> None:
        self._timer = None
        self._start_loads()

    def _spawn(self, work: Any, context: Context) -> None:
        self._tasks.add(task := asyncio.create_task(work, context=context))
        task.add_done_callback(self._tasks.remove)

    async def _run_load(self, model: _Model, victim: _Model | None) -> None:
        """Other users may need the load, so it has neither its first user's deadline nor scope."""
        adopt_urgency(replace(current_urgency(), priority=model.priority, deadline=None))
        current_scope.set(TaskScope())
        started = time.monotonic()
        try:
            if victim:
                await _unload(victim)
            model.value = await self._load(model.id)
        except asyncio.CancelledError:
            model.error = TaskCancelledError(f"the load of {model.id} was cancelled")
        except Exception as error:
            model.error = error
        self._cache.finish_load(model, time.monotonic() - started, failed=model.error is not None)
        if model.error is not None:
            self._forget(model)
        model.load_ended.set()  # first, so that its users have it before a load can evict it
        self._start_loads()


def _on_donation(scope: TaskScope, donate: Callable[[float], None]) -> None:
    event_loop, previous = asyncio.get_running_loop(), scope.when_donated

    def when_donated(priority: float) -> None:
        event_loop.call_soon_threadsafe(donate, priority)
        if previous:
            previous(priority)

    scope.when_donated = when_donated
    donate(scope.donated_priority)


async def _unload_after(users: list[Any], model: _Model) -> None:
    await asyncio.wait(users)
    await _unload(model)


async def _unload(model: _Model) -> None:
    """Calls `__del__`, as Ray Serve does, since other references may keep the model alive."""
    value, model.value = model.value, None
    if finalize := getattr(value, "__del__", None):
        try:
            is_async = inspect.iscoroutinefunction(finalize)
            await (finalize() if is_async else asyncio.to_thread(finalize))
        except Exception:
            logger.exception("the __del__ of the model %s failed", model.id)


class ReplicaModels:
    """The models of all multiplexed functions in this replica. Make it on the replica's loop."""

    current: ClassVar["ReplicaModels | None"] = None

    def __init__(self, invoker: Invoker) -> None:
        self._invoker = invoker
        self._event_loop = asyncio.get_running_loop()
        self._loaders: dict[object, _Loader] = {}
        self._changed = asyncio.Event()

    async def get(self, function: Any, owner: tuple[Any, ...], capacity: int, model_id: str) -> Any:
        """`owner` holds `self` for a method."""
        if asyncio.get_running_loop() is not self._event_loop:  # a sync method's own loop
            work = self.get(function, owner, capacity, model_id)
            future = asyncio.run_coroutine_threadsafe(work, self._event_loop)
            return await asyncio.wrap_future(future)
        key = function, *map(id, owner)
        if key not in self._loaders:
            load = partial(self._invoker.direct(function), *owner)
            self._loaders[key] = _Loader(load, capacity, self._changed.set)
        return await self._loaders[key].get(model_id)

    async def poll(self, known: frozenset[str] | None) -> frozenset[str]:
        """The ids of the models that are here or on their way, once they differ from `known`."""
        while (ids := self._ids()) == known:
            self._changed.clear()
            await self._changed.wait()
        return ids

    async def unload_all(self) -> None:
        for loader in list(self._loaders.values()):
            await loader.unload_all()

    def _ids(self) -> frozenset[str]:
        return frozenset(id for loader in self._loaders.values() for id in loader.models)
