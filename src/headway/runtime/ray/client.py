"""A Ray cluster as one process uses it."""

import hashlib
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle

from headway.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    InvalidRequest,
    ObjectLostError,
    RayError,
    RaySystemError,
    TaskUnschedulableError,
)
from headway.runtime.assignment import merge_runtime_envs
from headway.runtime.backend import ActorInfo, ActorInterface, Arguments, RemoteCode, Returns
from headway.runtime.core.client import name_taken
from headway.runtime.core.driver_config import DriverConfigWatcher
from headway.runtime.core.objects import Ref
from headway.runtime.core.results import ACTOR_GONE, GROUP_REMOVED, too_large
from headway.runtime.core.task_states import STATE_NAMES
from headway.runtime.introspection import TaskReport
from headway.runtime.loop import Loop
from headway.runtime.options import ActorOptions, ResourceOptions, TaskOptions
from headway.runtime.placement import matches_labels, no_such_node
from headway.runtime.ray import internals
from headway.runtime.ray.cluster import RayCluster
from headway.runtime.ray.dispatcher import RayDispatcher
from headway.runtime.ray.introspection import RELOADS_VARIABLE, RayIntrospection
from headway.runtime.ray.messages import ActorRequest, CancelRequest, DonateRequest
from headway.runtime.ray.object_store import RayObjectStore, deserialize_ref
from headway.runtime.ray.placement import RayPlacementGroups, poll_removal, ray_actor_options
from headway.runtime.ray.remote_calls import RefWatcher, error_value
from headway.runtime.ray.submission import RayTaskRecord, spares_children
from headway.runtime.ray.transport import THREADS, RayTransport
from headway.runtime.ray.worker import BaseRayClient, RayActor, WorkerEnvironment, WorkerSetup
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.links import LocalLink
from headway.runtime.rpc.messages import STREAMING, ActorInit, pack_urgency
from headway.runtime.rpc.protocols import COORDINATOR
from headway.runtime.rpc.serialization import SerializedError
from headway.runtime.scope import TaskScope
from headway.scheduling.tasks.resources import ResourceDemand

RETRY_SECONDS = 0.1
_FAILED_ACTOR_SECONDS = 10
"""How long an actor whose constructor failed lives on, to tell its callers why."""
_LOST = SerializedError.of(
    ObjectLostError("the object belongs to a runtime that has been shut down")
)


class RayClient(BaseRayClient):
    """Implements `RuntimeBackend` in any driver or worker on Ray, not only a `ray://` client."""

    is_cluster = True
    refill_seconds = 0.015

    def __init__(
        self,
        address: str,
        namespace: str,
        starvation: tuple[float, float],
        *,
        is_fixed: bool,
        disconnect: Callable[[], None] = lambda: None,
    ) -> None:
        """`is_fixed` says that no node will join."""
        loop = Loop()
        self.starvation = starvation
        self.is_fixed = is_fixed
        self.watcher = RefWatcher(loop)
        self.store = RayObjectStore(self, self.watcher)
        link = LocalLink(loop, COORDINATOR.handlers(RayCoordinator(self)))
        transport = RayTransport(self, self.watcher, self.store)
        super().__init__(loop, link, transport, self.store, address, secrets.randbits(48))
        self.waits.wait_as_task = self.watcher.wait_as_task
        self.groups = RayPlacementGroups(self, self.watcher)
        self.cluster = RayCluster(self._held)
        self.introspection = RayIntrospection(self, lambda: self.namespace, self._own_tasks)
        self.namespace = namespace
        self._disconnect = disconnect
        self._driver: DriverConfigWatcher | None  # None in a worker
        self._driver = DriverConfigWatcher(namespace, self.objects.new_id)
        self._environment = WorkerEnvironment(b"", {})

    @cached_property
    def dispatcher(self) -> RayDispatcher:
        return RayDispatcher(self)

    @cached_property
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    @cached_property
    def scratch(self) -> Path:
        name = hashlib.sha256(ray.get_runtime_context().gcs_address.encode()).hexdigest()[:8]
        folder = Path(tempfile.gettempdir(), f"headway-{os.getuid()}-{name}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        return folder

    def work_for(self, namespace: str, environment: WorkerEnvironment) -> None:
        self.namespace, self._environment, self._driver = namespace, environment, None

    def cancel_submitted(self, scope: TaskScope) -> None:
        """Spares the running task's children if its cancellation was not recursive."""
        if not (scope is self.waits.task and scope.submitted and spares_children()):
            super().cancel_submitted(scope)

    def submit(self, code: RemoteCode, arguments: Arguments, options: TaskOptions) -> Returns:
        if not self._driver:
            options = self.introspection.inherit(options)
        spec, function = self._task_spec(code, options), self._store_code(code)
        if (spec.returns == STREAMING or spec.time_limit) and internals.in_client_mode():
            what = "time_limit" if spec.time_limit else "generator tasks"
            raise InvalidRequest(
                f"ray:// cannot do {what}; run this program on a node of the cluster"
            )
        packed, inputs = self.objects.pack_arguments(arguments, code.name)
        urgency, environment = options.urgency(), self._own_environment()
        with self.loop:
            refs = self._new_outputs(spec.returns, urgency, shared=True)
            result = self._as_returned(refs, spec.returns, routed=False)
            if error := self._unschedulable(spec.name, options, TaskUnschedulableError):
                for ref in refs:
                    self.objects.settle(ref, error)
                return result
            if inputs and urgency.is_set:
                self.waits.donate(inputs, urgency.priority)
            task = RayTaskRecord(
                range(refs[0].id, refs[0].id + len(refs)),
                self.dispatcher.window_demand(options.demand),
                urgency,
                is_actor=False,
                spec=spec,
                options=options,
                environment=environment,
                arguments=packed,
                inputs=[function, *inputs],
                refs=refs,
                retries=spec.max_retries,
            )
            self.dispatcher.add(task)
            return result

    def create_actor(
        self, code: RemoteCode, args: Arguments, options: ActorOptions, interface: ActorInterface
    ) -> ActorInfo:
        if options.name and (found := self.find_actor(options.name, options.namespace)):
            if options.get_if_exists:
                return found
            raise name_taken(options.name)
        options, cls = self.introspection.inherit(options), self._store_code(code)
        packed, inputs = self.objects.pack_arguments(args, code.name)
        with self.loop:
            if error := self._unschedulable(code.name, options, ActorUnschedulableError):
                return deserialize_ref(self.objects.new_id(), error), interface
        setup, runtime_env = options.environment or self._own_environment()
        settings = ray_actor_options(options) | {
            "name": options.name,
            "namespace": (options.namespace or self.namespace) if options.name else None,
            "lifetime": options.lifetime,
            "max_restarts": options.max_restarts,
            "max_concurrency": THREADS,  # the mailbox applies the user's limit
            "runtime_env": merge_runtime_envs(runtime_env, options.runtime_env),
            **internals.class_label(code.name),
        }
        urgency = pack_urgency(options.urgency())
        init = ActorInit(code.name, packed, urgency, options.concurrency)
        refs, pickled = self.objects.pack([cls, *inputs], "the refs"), pickle.dumps(interface)
        request = ActorRequest(setup, init, refs, options.assignment, pickled)
        try:
            handle = self._actor_class.options(**settings).remote(request)
        except ray.exceptions.ActorAlreadyExistsError:
            return self.create_actor(code, args, options, interface)
        if options.name:
            internals.kv_put(internals.actor_id(handle), pickled)
        actor = _ref_to(handle)
        if options.group:
            check = partial(self._group_checked, actor.id, options.max_restarts != 0)
            with self.loop:
                poll_removal(self.watcher, options.group, check)
        return actor, interface

    def find_actor(self, name: str, namespace: str | None) -> ActorInfo | None:
        for _ in range(100):  # the actor's creator may be about to store its interface
            try:
                handle = ray.get_actor(name, namespace or self.namespace)
            except ValueError:
                return None
            if pickled := internals.kv_get(internals.actor_id(handle)):
                return _ref_to(handle), pickle.loads(pickled)
            time.sleep(0.02)
        raise InvalidRequest(f"the actor {name!r} was not started by Headway", "name")

    def weak_actor(self, id: int, name: str, namespace: str) -> ObjectRef:
        found = self.find_actor(name, namespace)  # Ray's handles from a name are weak
        return (
            found[0] if found and int(found[0].hex(), 16) == id else deserialize_ref(id, ACTOR_GONE)
        )

    def kill(self, actor: ObjectRef, *, no_restart: bool) -> None:
        self._kill(self.objects.local_ref(actor), "it was killed", no_restart=no_restart)

    def _group_checked(self, actor_id: int, restarts: bool, is_removed: bool) -> bool:
        """Returns whether to check again, which only an actor that can restart needs: Ray kills
        a placed actor together with its group."""
        actor = self.objects.find(actor_id)
        if actor and is_removed:
            self._kill(actor, GROUP_REMOVED.text(), no_restart=True)
        return bool(restarts and actor and actor.value is None)

    def _kill(self, ref: Ref, cause: str, *, no_restart: bool) -> None:
        if ref.serialized_ref is not None:
            ray.kill(ref.serialized_ref, no_restart=no_restart)
        if no_restart:  # Ray may still deliver a call meanwhile
            error = SerializedError.of(ActorDiedError(f"the actor is dead: {cause}"))
            with self.loop:
                self.objects.settle(ref, error)
                self.calls.on_actor_died(ref.id, error, None)

    def resources(self) -> tuple[dict[str, float], dict[str, float]]:
        return ray.cluster_resources(), ray.available_resources()

    def environment(self) -> WorkerEnvironment:
        setup, own = self._own_environment()
        shipped = ray.get_runtime_context().runtime_env
        return WorkerEnvironment(setup, merge_runtime_envs(shipped, own))

    def run_without_runtime_env(self, function: Callable[[], object]) -> None:
        """Ray passes a driver's `runtime_env` down to everything that the driver starts, directly
        or not. So a driver that has one runs `function` in a new driver that has none."""
        if not ray.get_runtime_context().runtime_env:
            function()
            return
        code = (
            "import headway, pickle, sys; headway.init(sys.argv[1]); "
            "pickle.load(sys.stdin.buffer)()"
        )
        variables = {k: v for k, v in os.environ.items() if k != internals.JOB_CONFIG_VARIABLE}
        command = [sys.executable, "-P", "-c", code, self.address]
        ran = subprocess.run(
            command, input=pickle.dumps(function), env=variables, capture_output=True
        )
        if ran.returncode:
            cause = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RaySystemError(f"a child process could not join the cluster: {cause}")

    def shutdown(self) -> None:
        with self.loop:
            self.coordinator_lost()
        self.loop.close()
        if "dispatcher" in vars(self):
            self.dispatcher.poller.close()
        self._disconnect()

    @cached_property
    def _actor_class(self) -> Any:
        return ray.remote(RayActor)

    def _held(self) -> dict[ResourceDemand, int]:
        with self.loop:
            return self.dispatcher.scheduler.backlog() if "dispatcher" in vars(self) else {}

    def _own_tasks(self, job: str) -> list[TaskReport]:
        """A task counts as running once it has been submitted to Ray."""
        with self.loop:
            ended, unfinished = self.dispatcher.ended, self.dispatcher.scheduler.producers
            return [
                TaskReport(id, name, "FAILED" if error else "FINISHED", job, error, assignment)
                for id, name, error, assignment in ended
            ] + [
                TaskReport(id, t.spec.name, STATE_NAMES[t.state], job, None, t.options.assignment)
                for id, t in unfinished.items()
                if id == t.outputs[0]
            ]

    @cached_property
    def _labels(self) -> list[dict[str, str]]:
        """Each node's, in a cluster that `is_fixed`."""
        return [node["Labels"] for node in self.cluster.nodes()]

    def _own_environment(self) -> WorkerEnvironment:
        """A reload changes the `runtime_env`, which makes Ray use new workers."""
        with self.loop:
            if self._driver and (config := self._driver.changed()):
                arguments = self.address, self.namespace, self.starvation
                new_client = partial(RayClient, *arguments, is_fixed=self.is_fixed)
                setup = WorkerSetup(new_client, self.namespace, config.path, config.telemetry)
                reloads = self._driver.reloads
                runtime_env = {"env_vars": {RELOADS_VARIABLE: str(reloads)}} if reloads else {}
                self._environment = WorkerEnvironment(pickle.dumps(setup), runtime_env)
            return self._environment

    def _unschedulable(
        self, name: str, options: ResourceOptions, kind: type[RayError]
    ) -> SerializedError | None:
        """On a cluster that can grow, work that fits no node waits for one instead."""
        selector = self.is_fixed and options.label_selector
        if selector and not any(matches_labels(selector, labels) for labels in self._labels):
            return SerializedError.of(no_such_node(kind, name, selector))
        if not self.is_fixed or self.dispatcher.fits(options.demand):
            return None
        node = self.dispatcher.window.nodes[0]
        total = {key: amount for key, amount in node.items() if not key.startswith("node:")}
        return too_large(kind, name, options.demand, total)


class RayCoordinator:
    """Implements `CoordinatorMessages`. On Ray there is no shared coordinator: each
    process has one of these, which acts through its dispatcher and Ray."""

    def __init__(self, client: RayClient) -> None:
        self._client = client

    def locate_actor(self, actor_id: int, stale: str | None) -> None:
        client = self._client
        actor = client.objects.find(actor_id)
        if actor is None or actor.serialized_ref is None or actor.value is not None:
            error = actor.value if actor and type(actor.value) is SerializedError else ACTOR_GONE
            client.calls.on_actor_died(actor_id, error, None)
        else:
            incarnation = actor.serialized_ref.incarnation.remote()
            client.watcher.watch(incarnation, partial(self._located, actor_id))

    def fetch_object(self, id: int) -> None:
        if ref := self._client.objects.find(id):
            if ref.serialized_ref is None:
                self._client.objects.settle(ref, _LOST)
            else:
                self._client.store.fetch(ref)

    def donate(self, ids: list[int], priority: float) -> None:
        client = self._client
        _, elsewhere = client.dispatcher.scheduler.donate(ids, priority, time.monotonic())
        for id in elsewhere:
            if id in client.calls.unfinished:
                client.waits.on_donate_to_call(id, priority)
            else:
                client.store.ask_owner(id, DonateRequest(priority))
        client.dispatcher.submit_ready()

    def cancel(self, id: int, force: bool, recursive: bool) -> None:
        client = self._client
        if task := client.dispatcher.scheduler.producers.get(id):
            client.dispatcher.stop(task, force=force, recursive=recursive)
        elif not client.calls.cancel(id, recursive):
            client.store.ask_owner(id, CancelRequest(force, recursive))

    def remove_refs(self, ids: list[int]) -> None:
        """Forgets the channels of actors whose handles have gone."""
        for id in ids:
            if self._client.objects.find(id) is None:
                self._client.calls.on_actor_died(id, ACTOR_GONE, None)

    def actor_listening(self, address: str) -> None:
        self._client.actor_started.set_result(address)

    def actor_init_failed(self, error: SerializedError) -> None:
        self._client.actor_started.set_result(error)
        exit_at = time.monotonic() + _FAILED_ACTOR_SECONDS
        self._client.loop.at(exit_at, lambda: ray.kill(ray.get_runtime_context().current_actor))

    def actor_exited(self) -> None:
        """Ray's own way out delivers the replies that are under way."""
        ray.get_runtime_context().current_actor.__ray_terminate__.remote()

    def _ignore(self, *_: object) -> None:
        """Ray counts references and frees a blocked task's CPUs by itself. Refs need no
        confirming, and replies go straight to their callers."""

    export_object = fulfil_object = add_ref = task_blocked = task_unblocked = _ignore
    confirm_refs = forward_reply = forward_item = _ignore

    def _located(self, actor_id: int, outcome: str | SerializedError | BaseException) -> None:
        if isinstance(outcome, ray.exceptions.ActorUnavailableError):  # it is being restarted
            again = partial(self.locate_actor, actor_id, None)
            self._client.loop.at(time.monotonic() + RETRY_SECONDS, again)
        elif isinstance(outcome, str):
            self._client.calls.on_actor_located(actor_id, outcome)
        else:
            error = error_value(outcome) if isinstance(outcome, BaseException) else outcome
            self._client.calls.on_actor_died(actor_id, error, None)


def _ref_to(actor: ActorHandle[RayActor]) -> Ref:
    return deserialize_ref(int.from_bytes(internals.actor_id(actor)), actor)
