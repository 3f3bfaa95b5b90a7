"""Holds one process's tasks in order of urgency, and hands them to Ray as its window allows."""

import secrets
import time
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any

import ray

from headway.runtime.core.objects import ObjectTable, Ref
from headway.runtime.core.results import CANCELLED, EXPIRED, overran
from headway.runtime.core.streams import StreamTable
from headway.runtime.loop import Loop
from headway.runtime.options import ResourceOptions
from headway.runtime.ray import running
from headway.runtime.ray.cancelling import Canceller
from headway.runtime.ray.capacity import Capacity, Surveyor, read_capacity
from headway.runtime.ray.errors import as_value
from headway.runtime.ray.functions import Functions
from headway.runtime.ray.group_windows import GroupWindows
from headway.runtime.ray.internals import in_client_mode
from headway.runtime.ray.sealing import seal, unseal
from headway.runtime.ray.store import Bundle, RayStore
from headway.runtime.ray.task_batch import TaskBatch, followers
from headway.runtime.ray.task_record import RayTaskRecord
from headway.runtime.ray.watcher import Watcher
from headway.runtime.rpc.messages import STREAMING
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.resources import ResourceDemand
from headway.scheduling.tasks.scheduler import TaskScheduler, TaskState
from headway.scheduling.tasks.window import SubmissionWindow

SURVEY_SECONDS = 0.25
LATE_SECONDS = 0.25
"""How long past a deadline to wait for word that the task began in time."""
MOST_FUNCTIONS = 1000


class Dispatcher:
    """All methods need the loop's lock held."""

    def __init__(
        self,
        loop: Loop,
        watcher: Watcher,
        objects: ObjectTable,
        store: RayStore,
        streams: StreamTable,
        starvation: Starvation,
    ) -> None:
        self.window = SubmissionWindow(read_capacity().nodes)
        self.scheduler = TaskScheduler[RayTaskRecord](self.window.size(), starvation)
        self.surveyor = Surveyor(secrets.token_hex(8))
        self._loop = loop
        self._watcher = watcher
        self._objects = objects
        self._store = store
        self._streams = streams
        self._seconds: dict[int, float] = {}  # of the last task, by the id of its code
        self._functions = Functions()
        self._canceller = Canceller(watcher)
        self._groups = GroupWindows(loop, watcher, self.scheduler, self.stop)
        self._large: set[str] = set()  # the functions that have returned a large value
        self._demands: dict[
            ResourceDemand, ResourceDemand
        ] = {}  # what each counts for in the window
        self._fitting: dict[ResourceDemand, bool] = {}
        self._surveying = self._progressed = False

    def counted(self, options: ResourceOptions) -> ResourceDemand:
        """A placement group's bundles are a window of their own."""
        demand = options.demand
        if demand.place:
            return demand
        if demand not in self._demands:
            self._demands[demand] = self.window.demand(demand.amounts())
            self._resize()
        if any(demand) and not any(self._demands[demand]):
            self._survey_soon()  # a node that could run it may have joined
        return self._demands[demand]

    def fits(self, demand: ResourceDemand) -> bool:
        """Whether a node could run it, as last known."""
        if demand not in self._fitting:
            self._fitting[demand] = bool(demand.place) or self.window.fits(demand.amounts())
        return self._fitting[demand]

    def add(self, job: RayTaskRecord) -> None:
        if error := next(
            (ref.value for ref in job.inputs if type(ref.value) is SerializedError), None
        ):
            self._finish(job, [error] * len(job.refs))
            return
        if group := job.options.group:
            self._groups.add(job, group)
        if job.inputs[0].id not in self._seconds and self.window.expect(1):
            self._resize()
        missing = {ref.id: ref for ref in job.inputs if ref.value is None}
        self.scheduler.add(job, tuple(missing), time.monotonic())
        for ref in missing.values():
            self._objects.when_ready(ref, partial(self._loop.soon, self._resolved, ref))
        if job.urgency.deadline is not None:
            job.timer = self._loop.at(job.urgency.deadline, partial(self.stop, job, EXPIRED))
        self.send_ready()

    def stop(
        self,
        job: RayTaskRecord,
        verdict: SerializedError = CANCELLED,
        *,
        force: bool = True,
        recursive: bool = True,
    ) -> None:
        job.verdict = job.verdict or verdict
        if job.line:
            job.line.stop(partial(self._canceller.cancel, force=force, recursive=recursive))
        elif job.sent is not None:
            self._canceller.cancel(job.sent, force=force, recursive=recursive)
        elif job.state is not TaskState.IDLE:
            self._finish(job, [verdict] * len(job.refs))

    def send_ready(self) -> None:
        now = time.monotonic()
        while job := self.scheduler.start_next(now):
            self._send(job)
        if self.scheduler.queued:
            self._survey_soon()

    def _survey_soon(self) -> None:
        if not self._surveying:
            self._surveying, self._progressed = True, False
            self._loop.at(time.monotonic() + SURVEY_SECONDS, self._survey)

    def _resolved(self, ref: Ref) -> None:
        if type(ref.value) is SerializedError:
            for job in self.scheduler.consumers(ref.id):
                self._finish(job, [ref.value] * len(job.refs))
        else:
            self.scheduler.resolve(ref.id, time.monotonic())
            self.send_ready()

    def _send(self, job: RayTaskRecord) -> None:
        self._loop.cancel(job.timer)
        spec, runtime_env = job.spec, job.environment.runtime_env
        if rest := followers(self.scheduler, job, self._seconds.get(job.inputs[0].id, 1)):
            self._send_line([job, *rest])
            return
        runner: Any = running.run_apart if spec.name in self._large else running.run
        if (deadline := job.urgency.deadline) is not None and not in_client_mode():
            expire = partial(self.stop, job, EXPIRED, force=False)
            job.timer = self._loop.at(deadline + LATE_SECONDS, expire)
            runner = running.run_streaming
        if spec.returns == STREAMING or spec.time_limit:
            runner = running.run_streaming
        try:
            function = self._functions.find(
                runner, job.options, spec.name, spec.max_calls, runtime_env
            )
            sent = function.remote(seal(job.order()), *job.nearby())
        except Exception as error:  # Ray refuses some options only now
            self._finish(job, [as_value(error)] * len(job.refs))
            return
        job.sent, contents = sent if runner is running.run_apart else (sent, None)
        if runner is running.run_streaming:
            Thread(target=self._follow, args=(job, sent), daemon=True).start()
        else:
            self._watcher.watch(job.sent, partial(self._ended, job, contents))

    def _send_line(self, jobs: list[RayTaskRecord]) -> None:
        line = TaskBatch(
            self._loop,
            self._watcher,
            self._store,
            self.scheduler,
            jobs,
            self._reported,
            self._returned,
        )
        first = jobs[0]
        function = self._functions.find(
            running.run_line, first.options, "", 0, first.environment.runtime_env
        )
        line.follow(function.remote(seal((line.id, [job.order() for job in jobs]))))

    def _returned(self, jobs: list[RayTaskRecord]) -> None:
        for job in jobs:
            if job.verdict and job.state is not TaskState.IDLE:
                self._finish(job, [job.verdict] * len(job.refs))
            elif job.state is TaskState.RUNNING:
                self._withdraw(job)
                self.add(job)
        self._loop.soon(self.send_ready)

    def _follow(self, job: RayTaskRecord, events: Any) -> None:
        """On a thread of its own, since Ray's generators have no callbacks."""
        post, index = self._watcher.post, 0
        try:
            for ref in events:
                event = ray.get(ref)
                if isinstance(event, running.Report):
                    post(self._ended, job, None, event, None)
                    return
                if isinstance(event, running.Began):
                    post(self._began, job)
                else:
                    post(self._streams.on_item, job.refs[0].id, index, None, event)
                    index += 1
            raise ray.exceptions.WorkerCrashedError
        except Exception as error:
            post(self._ended, job, None, None, error)

    def _began(self, job: RayTaskRecord) -> None:
        self._loop.cancel(job.timer)
        if limit := job.spec.time_limit:
            verdict = overran(job.spec)
            job.timer = self._loop.at(time.monotonic() + limit, partial(self.stop, job, verdict))

    def _ended(
        self, job: RayTaskRecord, contents: Any, sealed: Any, error: BaseException | None
    ) -> None:
        job.sent, self._progressed = None, True
        if error:
            self._finish(job, [job.verdict or as_value(error)] * len(job.refs))
        else:
            self._reported(job, unseal(sealed), contents)
        self._loop.soon(self.send_ready)  # after its consumers have joined the queue

    def _reported(self, job: RayTaskRecord, report: running.Report, contents: Any = None) -> None:
        self._progressed = True
        if job.verdict and type(report.results[0]) is SerializedError:
            self._finish(job, [job.verdict] * len(job.refs))
        elif report.may_retry and job.retries:
            job.retries -= 1
            self._withdraw(job)
            self.add(job)
        else:
            waited = time.monotonic() - job.started - report.seconds
            changed = self.window.expect(report.seconds)
            if not job.demand.place:
                changed |= self.window.waited(job.demand, waited, report.seconds)
            if changed:
                self._resize()
            self._finish(job, [self._placed(job, value, contents) for value in report.results])
            if len(self._seconds) > MOST_FUNCTIONS:
                self._seconds.clear()
            self._seconds[job.inputs[0].id] = 1 if job.spec.name in self._large else report.seconds

    def _placed(self, job: RayTaskRecord, value: Value, contents: Any) -> Value:
        if type(value) is Bundle and value.is_large:
            self._large.add(job.spec.name)
            return replace(value, content=contents) if value.content is None else value
        return value

    def _withdraw(self, job: RayTaskRecord) -> None:
        self._loop.cancel(job.timer)
        if job.state is not TaskState.IDLE:
            self.scheduler.remove(job, time.monotonic())

    def _finish(self, job: RayTaskRecord, results: list[Value]) -> None:
        self._withdraw(job)
        for ref, value in zip(job.refs, results, strict=True):
            self._objects.settle(ref, value)

    def _survey(self) -> None:
        wanted = self.scheduler.load() if self.scheduler.queued else {}
        bundles = [
            (each.amounts(), n) for each, n in wanted.items() if any(each) and not each.place
        ]
        self.surveyor.survey(bundles, partial(self._watcher.post, self._surveyed, bool(bundles)))

    def _surveyed(self, was_holding: bool, capacity: Capacity | None) -> None:
        if capacity:
            if capacity.nodes != self.window.nodes:
                self.window.nodes, self._demands, self._fitting = capacity.nodes, {}, {}
            else:
                held = [demand for demand in self.scheduler.backlog() if not demand.place]
                self.window.widen(held, capacity.idle)
        if not self._progressed:
            self._free_promised()
        if not self.scheduler.queued:
            self.window.undo_widening()
        self._resize()
        self._surveying = self._progressed = False
        self.send_ready()
        if was_holding and not self._surveying:  # once more, to withdraw the demand
            self._surveying = True
            self._survey()

    def _free_promised(self) -> None:
        """A group's window cannot widen, and the task in it may be blocked on a held one."""
        for job in filter(None, map(self.scheduler.producers.get, list(self._store.promised))):
            if job.state is TaskState.QUEUED and job.demand.place:
                self.scheduler.remove(job, time.monotonic())
                job.demand = ResourceDemand()
                self.scheduler.add(job, (), time.monotonic())

    def _resize(self) -> None:
        self.scheduler.resources.resize(self.window.size())
