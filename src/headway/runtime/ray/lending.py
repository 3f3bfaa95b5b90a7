"""Starts a task on a CPU that one of this process's bulk tasks holds, since Ray cannot preempt."""

from typing import Any

import ray

from headway.runtime.ray import internals, worker
from headway.runtime.ray.remote_calls import RefWatcher
from headway.runtime.ray.submission import RayTaskRecord
from headway.scheduling.tasks.lending import CpuLenders
from headway.scheduling.tasks.resources import UNIT, ResourcePool
from headway.scheduling.tasks.scheduler import TaskState
from headway.scheduling.tasks.window import SubmissionWindow


class CpuLending:
    """A *borrower* asks Ray for no CPUs, on the node of a running bulk task. The window still
    counts its CPUs, so no further bulk task is submitted until they are back. Only the CPUs
    of bulk tasks that have reported their nodes are lent: a task that entered Ray sooner would wait
    behind them there. Hold the loop's lock.
    """

    def __init__(self, watcher: RefWatcher, window: SubmissionWindow, pool: ResourcePool) -> None:
        self.most_idle_cpus = 0.0
        """On any one node, at the last poll."""
        self._watcher, self._window, self._pool = watcher, window, pool
        self._lenders = CpuLenders()
        pool.lendable_cpus = 0
        self._borrowers: list[RayTaskRecord] = []
        self._prepare: Any = ray.remote(worker.set_up)
        self._environment: worker.WorkerEnvironment | None = None  # of the last bulk task
        self._is_preparing = False

    def report(self, task: RayTaskRecord, node: str) -> None:
        """Notes where a task has started or ended."""
        if task.bulk and task.demand.cpus and not task.demand.place:
            self._lenders.report(node, task.demand.cpus, self._pool.bulk_cpus)
            self._pool.lendable_cpus = self._lenders.reported_cpus
            self._environment = task.environment

    def forget_ended(self) -> None:
        """Call it after tasks have started, since a bulk task's report stands for its successor."""
        self._lenders.keep(self._pool.bulk_cpus)
        self._pool.lendable_cpus = self._lenders.reported_cpus

    def choose(self, task: RayTaskRecord) -> None:
        """Sets the `lender` of a task that is about to be submitted."""
        task.lender, demand = None, task.demand
        # Ray gives a borrower one OpenMP thread, which would slow a task that asked for several.
        wants_one_cpu = 0 < demand.cpus <= UNIT and not (demand.custom or demand.place)
        if not self._pool.bulk_cpus or task.bulk or not wants_one_cpu:
            return
        options = task.options
        runs_anywhere = (
            options.scheduling_strategy in (None, "DEFAULT") and not options.label_selector
        )
        if runs_anywhere and self._is_full(demand.cpus):
            self._borrowers = [
                each for each in self._borrowers if each.lender and each.state is TaskState.RUNNING
            ]
            # Short tasks are submitted ahead of their turn, and so share what they borrow.
            depth = self._window.depth
            borrowed = [(each.lender or "", each.demand.cpus // depth) for each in self._borrowers]
            if lender := self._lenders.choose(demand.cpus // depth, borrowed):
                task.lender = lender
                self._borrowers.append(task)

    def keep_spare_worker(self) -> None:
        """Call it at intervals. A node whose CPUs are all taken ends its idle workers, and a new
        one takes about a second to start. An empty task counts as use."""
        node = self._lenders.choose(1, ())
        if node and self._environment and self._is_full(UNIT) and not self._is_preparing:
            setup, runtime_env = self._environment
            self._is_preparing = True
            there = self._prepare.options(
                num_cpus=0,
                scheduling_strategy=internals.prefer_node(node),
                runtime_env=runtime_env,
                enable_task_events=False,
            )
            self._watcher.watch(there.remote(setup), self._prepared)

    def _prepared(self, _: object) -> None:
        self._is_preparing = False

    def _is_full(self, cpus: int) -> bool:
        total = self._pool.total.cpus
        is_overdrawn = total - self._pool.free_cpus > total // self._window.depth
        return is_overdrawn or self.most_idle_cpus * UNIT < cpus
