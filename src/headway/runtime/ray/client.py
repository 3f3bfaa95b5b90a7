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
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headway.exceptions import (
    ActorDiedError,
    InvalidRequest,
    RayError,
    RaySystemError,
    TaskUnschedulableError,
)
from headway.runtime.backend import ActorInterface, Arguments, RemoteCode, Returns
from headway.runtime.core.client import CoreClient, name_taken
from headway.runtime.core.driver_config import DriverConfigWatcher
from headway.runtime.core.objects import Ref
from headway.runtime.core.results import GROUP_REMOVED, too_large
from headway.runtime.loop import Loop
from headway.runtime.options import ActorOptions, ResourceOptions, TaskOptions
from headway.runtime.ray.actor import Actor
from headway.runtime.ray.cancelling import spares_children
from headway.runtime.ray.cluster import RayCluster
from headway.runtime.ray.coordinator import RayCoordinator
from headway.runtime.ray.dispatcher import Dispatcher
from headway.runtime.ray.functions import ray_options
from headway.runtime.ray.groups import RayGroups, follow
from headway.runtime.ray.internals import in_client_mode
from headway.runtime.ray.promises import NAMESPACE, ON_HEAD
from headway.runtime.ray.store import RayStore, admit
from headway.runtime.ray.task_record import RayTaskRecord
from headway.runtime.ray.transport import Exchanges
from headway.runtime.ray.watcher import Watcher
from headway.runtime.ray.workers import Environment, Setup
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.links import Handlers, LocalLink, handlers
from headway.runtime.rpc.messages import STREAMING, pack_urgency
from headway.runtime.rpc.serialization import SerializedError
from headway.runtime.scope import TaskScope
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.resources import UNIT, ResourceDemand

_PER_NODE = "node:__internal_implicit_resource_"
"""Every node has one of each resource whose name begins so."""
_MOST_CALLERS = 100_000


class RayClient(CoreClient):
    """Implements `Backend`, once Ray is connected."""

    is_cluster = True
    hosts_actor = False
    refill_seconds = 0.015

    def __init__(
        self,
        address: str,
        namespace: str,
        starvation: tuple[float, float],
        *,
        is_fixed: bool,
        disconnect: Callable[[], None],
    ) -> None:
        """`is_fixed` says that no node will join."""
        loop, hub = Loop(), RayCoordinator()
        self.hub_handlers: Handlers = handlers(hub)
        self.starvation = starvation
        self.watcher, self.store = Watcher(loop), RayStore()
        link = LocalLink(loop, self.hub_handlers)
        transport = Exchanges(loop, self.watcher, link)
        super().__init__(loop, {}, link, transport, self.store, address, secrets.randbits(48))
        hub.client = self.store.client = self
        transport.objects = self.objects
        self.waits.wait_as_task = self.watcher.wait_as_task
        self.groups = RayGroups(self, self.watcher)
        self.cluster = RayCluster(self._held)
        self._namespace = namespace
        self.is_fixed = is_fixed
        self._disconnect = disconnect
        self._watch: DriverConfigWatcher | None = DriverConfigWatcher(
            namespace, self.objects.new_id
        )
        self._environment = Environment(b"", {})

    @cached_property
    def dispatcher(self) -> Dispatcher:
        starvation = Starvation(*self.starvation)
        return Dispatcher(
            self.loop, self.watcher, self.objects, self.store, self._streams, starvation
        )

    @property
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

    def work_for(self, namespace: str, environment: Environment) -> None:
        """In a worker: what it submits belongs to the program whose work it runs."""
        self._namespace, self._environment, self._watch = namespace, environment, None

    def cancel_submitted(self, scope: TaskScope) -> None:
        if not (scope is self.waits.task and scope.submitted and spares_children()):
            super().cancel_submitted(scope)

    def submit(self, code: RemoteCode, arguments: Arguments, options: TaskOptions) -> Returns:
        spec, function = self._task_spec(code, options), self._export(code)
        if (spec.returns == STREAMING or spec.time_limit) and in_client_mode():
            what = "time_limit" if spec.time_limit else "generator tasks"
            raise InvalidRequest(
                f"ray:// cannot do {what}; run this program on a node of the cluster"
            )
        packed, inputs = self.objects.pack_arguments(arguments, code.name)
        urgency, environment = options.urgency(), self._own_environment()
        with self.loop:
            refs = self._outputs(spec.returns, urgency, shared=True)
            result = self._returns(refs, spec.returns, routed=False)
            if error := self._unschedulable(spec.name, options, TaskUnschedulableError):
                for ref in refs:
                    self.objects.settle(ref, error)
                return result
            if inputs and urgency.is_set:
                self.waits.donate(inputs, urgency.priority)
            job = RayTaskRecord(
                range(refs[0].id, refs[0].id + len(refs)),
                self.dispatcher.counted(options),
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
            self.dispatcher.add(job)
            return result

    def create_actor(
        self,
        code: RemoteCode,
        arguments: Arguments,
        options: ActorOptions,
        interface: ActorInterface,
    ) -> tuple[ObjectRef, ActorInterface]:
        if options.name and (found := self.find_actor(options.name, options.namespace)):
            if options.get_if_exists:
                return found
            raise name_taken(options.name)
        cls = self._export(code)
        packed, inputs = self.objects.pack_arguments(arguments, code.name)
        with self.loop:
            if error := self._unschedulable(code.name, options, ActorDiedError):
                return admit(self.objects.new_id(), error), interface
        setup, runtime_env = options.environment or self._own_environment()
        own_env = dict(options.runtime_env or {})
        variables = runtime_env.get("env_vars", {}) | own_env.get("env_vars", {})
        settings = _placed(ray_options(options), options) | {
            "name": options.name,
            "namespace": (options.namespace or self._namespace) if options.name else None,
            "lifetime": options.lifetime,
            "max_restarts": options.max_restarts,
            "max_concurrency": _MOST_CALLERS,
            "runtime_env": runtime_env | own_env | ({"env_vars": variables} if variables else {}),
        }
        needs, urgency = self.objects.pack([cls, *inputs]), pack_urgency(options.urgency())
        try:
            handle = self._actor_class.options(**settings).remote(
                setup, code.name, packed, needs, urgency, options.max_concurrency
            )
        except ray.exceptions.ActorAlreadyExistsError:
            return self.create_actor(code, arguments, options, interface)
        if options.name:
            internal_kv._internal_kv_put(_key(handle), pickle.dumps(interface), namespace=NAMESPACE)
        actor = _adopt(handle)
        if options.group:
            step = partial(self._group_checked, actor.id, options.max_restarts != 0)
            with self.loop:
                follow(self.loop, self.watcher, options.group, step)
        return actor, interface

    def find_actor(
        self, name: str, namespace: str | None
    ) -> tuple[ObjectRef, ActorInterface] | None:
        for _ in range(100):  # its maker may be about to describe it
            try:
                handle = ray.get_actor(name, namespace or self._namespace)
            except ValueError:
                return None
            if pickled := internal_kv._internal_kv_get(_key(handle), namespace=NAMESPACE):
                return _adopt(handle), pickle.loads(pickled)
            time.sleep(0.02)
        raise InvalidRequest(f"the actor {name!r} was not started by Headway", "name")

    def kill(self, actor: ObjectRef, *, no_restart: bool) -> None:
        self._kill(self.objects.own(actor), "it was killed", no_restart=no_restart)

    def _group_checked(self, actor_id: int, restarts: bool, is_removed: bool) -> bool:
        """Returns whether to check again. Once an actor is placed, Ray ends it with its group."""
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
                self.calls.on_actor_dead(ref.id, error, None)

    def kill_self(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor)

    def resources(self) -> tuple[dict[str, float], dict[str, float]]:
        return ray.cluster_resources(), ray.available_resources()

    def environment(self) -> Environment:
        setup, own = self._own_environment()
        shipped = dict(ray.get_runtime_context().runtime_env)
        variables = shipped.get("env_vars", {}) | own.get("env_vars", {})
        return Environment(setup, shipped | ({"env_vars": variables} if variables else {}))

    def run_without_runtime_env(self, function: Callable[[], object]) -> None:
        """Ray passes a program's `runtime_env` down to all that it starts, and to what those do."""
        if not ray.get_runtime_context().runtime_env:
            function()
            return
        code = (
            "import headway, pickle, sys; headway.init(sys.argv[1]); "
            "pickle.load(sys.stdin.buffer)()"
        )
        variables = {k: v for k, v in os.environ.items() if k != "RAY_JOB_CONFIG_JSON_ENV_VAR"}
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
            self.dispatcher.surveyor.close()
        self._disconnect()

    def abandon(self) -> None:
        self.loop.abandon()

    @cached_property
    def _actor_class(self) -> Any:
        return ray.remote(Actor)

    def _held(self) -> dict[ResourceDemand, int]:
        with self.loop:
            return self.dispatcher.scheduler.backlog() if "dispatcher" in vars(self) else {}

    def _own_environment(self) -> Environment:
        """Ray keeps workers apart by their environments, so a reload gets new ones."""
        with self.loop:
            if self._watch and (program := self._watch.changed()):
                setup = Setup(
                    self.address,
                    self._namespace,
                    self.starvation,
                    self.is_fixed,
                    program.path,
                    program.reporting,
                )
                reloads = self._watch.reloads
                runtime_env = {"env_vars": {"HEADWAY_RELOADS": str(reloads)}} if reloads else {}
                self._environment = Environment(pickle.dumps(setup), runtime_env)
            return self._environment

    def _unschedulable(
        self, name: str, options: ResourceOptions, kind: type[RayError]
    ) -> SerializedError | None:
        if not self.is_fixed or self.dispatcher.fits(options.demand):
            return None
        node = self.dispatcher.window.nodes[0]
        total = {key: amount for key, amount in node.items() if not key.startswith("node:")}
        return too_large(kind, name, options.demand, total)


def _placed(settings: dict[str, Any], options: ActorOptions) -> dict[str, Any]:
    if options.pinned == "here" and not in_client_mode():
        node = ray.get_runtime_context().get_node_id()
        settings["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
    elif options.pinned:
        settings["resources"] |= ON_HEAD
    elif options.spread:
        name, most = options.spread
        # Ray spreads only what asks for some resource.
        settings["resources"][_PER_NODE + name] = UNIT // (most or 1000) / UNIT
        settings["scheduling_strategy"] = "SPREAD"
    if options.near:
        settings["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
            options.near, soft=True, _spill_on_unavailable=True
        )
    if options.memory:
        settings["memory"] = options.memory
    return settings


def _adopt(handle: Any) -> Ref:
    return admit(int.from_bytes(_key(handle)), handle)


def _key(handle: Any) -> bytes:
    return bytes(handle._actor_id.binary())
