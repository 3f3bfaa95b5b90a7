"""The embedded runtime as one driver or worker uses it."""

import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

from headway.exceptions import InvalidRequest
from headway.runtime.assignment import variables_of
from headway.runtime.backend import ActorInfo, ActorInterface, Arguments, RemoteCode, Returns
from headway.runtime.cluster import LOOPBACK, ClusterReport, NodeStatus, resized, usage_of
from headway.runtime.core.client import CallerHandlers, CoreClient, name_taken
from headway.runtime.core.driver_config import DriverConfigWatcher, current_config
from headway.runtime.core.objects import Ref
from headway.runtime.embedded.introspection import EmbeddedIntrospection, node_id
from headway.runtime.embedded.object_store import SharedMemoryStore
from headway.runtime.embedded.program_code import CODE_KEYS, ProgramCode
from headway.runtime.embedded.transport import SocketTransport
from headway.runtime.ids import JobID, PlacementGroupID
from headway.runtime.loop import Loop
from headway.runtime.options import ActorOptions, ProgramOptions, TaskOptions
from headway.runtime.placement import (
    PlacementGroupHandle,
    PlacementGroupManager,
    PlacementGroupSpec,
    group_name_taken,
)
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc import protocols
from headway.runtime.rpc.links import Accept, Handlers
from headway.runtime.rpc.messages import ActorSpec, DriverConfig, TaskSpec, pack_urgency
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.urgency import Urgency, current_urgency


class EmbeddedClient(CoreClient):
    """Implements `RuntimeBackend`."""

    is_cluster = False
    is_fixed = True
    refill_seconds = 0.003
    coordinator: protocols.EmbeddedCoordinatorMessages

    def __init__(
        self,
        loop: Loop,
        connect: Accept,
        address: str,
        peer_id: int,
        program: ProgramOptions,
        driver: DriverConfig | None = None,
    ) -> None:
        """`connect` links to the coordinator. A worker gives its `DriverConfig`, which the
        tasks that it submits then share."""
        self.handlers: Handlers = {}
        link = connect(self.handlers, self.coordinator_lost)
        coordinator = protocols.EMBEDDED_COORDINATOR.stub(link.send)
        transport = SocketTransport(loop, coordinator, f"{address}-{peer_id:x}")
        self.store = store = SharedMemoryStore(address, peer_id)
        super().__init__(loop, link, transport, store, address, peer_id)
        self.coordinator = coordinator
        self.handlers |= protocols.CLIENT.handlers(_ClientHandlers(self))
        self.requests = protocols.COORDINATOR_REQUESTS.stub(self._request)
        self.namespace = namespace = program.namespace or f"anonymous-{peer_id:x}"
        self.node = socket.gethostname()
        self.scratch = Path(address).parent
        self.cluster = SingleNodeCluster(self)
        self.groups = EmbeddedGroups(self)
        self.after_shutdown: Callable[[], None] = lambda: None
        job = driver.job if driver else JobID.of(peer_id).hex()
        variables = driver.variables if driver else variables_of(program.runtime_env)
        code = ProgramCode.of(program.runtime_env)
        self._working_dir, self._import_path = code.working_dir, code.import_path(self.scratch)
        self.introspection = EmbeddedIntrospection(
            self, self.requests, peer_id, job, namespace, variables
        )
        self._responses: dict[int, Any] = {}
        self._driver = driver
        self._config_id = driver.id if driver else 0
        self._watcher = None if driver else DriverConfigWatcher(namespace, self.objects.new_id)

    def submit(self, code: RemoteCode, arguments: Arguments, options: TaskOptions) -> Returns:
        if options.runtime_env:
            env_vars(options.runtime_env)  # refuses what is not supported
        if self._driver:
            options = self.introspection.inherit(options)
        spec, function = self._task_spec(code, options), self._store_code(code)
        packed, inputs = self.objects.pack_arguments(arguments, code.name)
        urgency = options.urgency()
        with self.loop:
            outputs = self._new_outputs(spec.returns, urgency, shared=True)
            input_ids = self._share_inputs(function, inputs, urgency)
            id, config_id, given = outputs[0].id, self._config_id, options.assignment
            self.coordinator.submit_task(
                (id, spec, packed, input_ids, pack_urgency(urgency), config_id, given)
            )
            return self._as_returned(outputs, spec.returns, routed=False)

    def create_actor(
        self, code: RemoteCode, args: Arguments, options: ActorOptions, interface: ActorInterface
    ) -> ActorInfo:
        env_vars(options.runtime_env)  # refuses what is not supported
        options = self.introspection.inherit(options)
        init, given = TaskSpec(code.name, options.demand), options.assignment
        cls = self._store_code(code)
        packed, inputs = self.objects.pack_arguments(args, code.name)
        name = (options.namespace or self.namespace, options.name) if options.name else None
        detached, urgency = options.lifetime == "detached", options.urgency()
        spec = ActorSpec(interface, name, detached, options.max_restarts, options.concurrency)
        with self.loop:
            actor_id, input_ids = self.objects.new_id(), self._share_inputs(cls, inputs, urgency)
            config_id = self._config_id
            if options.environment:
                config_id = self.objects.new_id()
                config = options.environment._replace(id=config_id)
                self.coordinator.register_actor_config(config, detached)
        found = self.requests.create_actor(
            spec, (actor_id, init, packed, input_ids, pack_urgency(urgency), config_id, given)
        )
        actor = self._borrow_actor(*found)
        if found[0] != actor_id and not options.get_if_exists:
            raise name_taken(options.name)
        return actor

    def find_actor(self, name: str, namespace: str | None) -> ActorInfo | None:
        found = self.requests.find_actor((namespace or self.namespace, name))
        return self._borrow_actor(*found) if found else None

    def weak_actor(self, id: int, name: str, namespace: str) -> ObjectRef:
        return Ref(self.objects, id, inf, shared=True)  # not in the table, so nobody counts it

    def kill(self, actor: ObjectRef, *, no_restart: bool) -> None:
        actor_id = self.objects.local_ref(actor).id
        self._await_response(lambda id: self.coordinator.kill_actor(id, actor_id, no_restart))

    def resources(self) -> tuple[dict[str, float], dict[str, float]]:
        total, available = self.requests.resources()
        stored, capacity = self.store.files.usage()
        total["object_store_memory"] = float(capacity)
        if stored < capacity:
            available["object_store_memory"] = float(capacity - stored)
        return total, available

    def environment(self) -> DriverConfig:
        config = self._with_program(current_config(0, self.namespace))
        # A worker's own variables limit its threads and GPUs, which others must not take over.
        return config._replace(environment=self._driver.environment) if self._driver else config

    def run_without_runtime_env(self, function: Callable[[], object]) -> None:
        function()

    def shutdown(self) -> None:
        with self.loop:
            self.loop.poll()  # for the workers' last output
            self.coordinator_lost()
        self.loop.close()
        self.after_shutdown()

    def on_response(self, request_id: int, result: object) -> None:
        self._responses[request_id] = result
        self.loop.notify()

    def _share_inputs(self, code: Ref, inputs: list[Ref], urgency: Urgency) -> tuple[int, ...]:
        """Exports a task's inputs, after any new `DriverConfig`. Returns the inputs' ids."""
        if self._watcher and (config := self._watcher.changed()):
            self._config_id = config.id
            self.coordinator.register_driver(self._with_program(config))
        input_ids = [code.id]
        for ref in inputs:
            self.objects.share(ref)
            input_ids.append(ref.id)
        if inputs and urgency.is_set:
            self.waits.donate(inputs, urgency.priority)
        return tuple(input_ids)

    def _with_program(self, config: DriverConfig) -> DriverConfig:
        introspection = self.introspection
        return config._replace(
            path=[*self._import_path, *config.path],
            working_dir=str(self._working_dir) if self._working_dir else config.working_dir,
            job=introspection.job_id(),
            variables=introspection.variables(),
        )

    def _borrow_actor(self, id: int, interface: ActorInterface) -> ActorInfo:
        """Swaps the reference that came with the coordinator's response for an ordinary one."""
        with self.loop:
            ref = self.objects.borrow(id)
            self.coordinator.remove_refs([id])
        return ref, interface

    def _request(self, name: str, /, *arguments: Any) -> Any:
        return self._await_response(lambda id: self.coordinator.request(id, (name, arguments)))

    def _await_response(self, send: Callable[[int], None]) -> Any:
        with self.loop:
            send(request_id := self.objects.new_id())
        self.loop.wait(lambda: request_id in self._responses or self._lost_because)
        self._require_coordinator()
        return self._responses.pop(request_id)


class _ClientHandlers(CallerHandlers):
    """Implements `ClientMessages`."""

    def __init__(self, client: EmbeddedClient) -> None:
        super().__init__(client.calls, client.streams)
        self.object_ready = client.objects.on_object_ready
        self.refs_confirmed = client.calls.on_refs_confirmed
        self.actor_located = client.calls.on_actor_located
        self.actor_died = client.calls.on_actor_died
        self.donate_to_call = client.waits.on_donate_to_call
        self.cancel_call = client.calls.cancel
        self.response = client.on_response

    def output(self, stream: str, text: str) -> None:
        with suppress(AttributeError, OSError, ValueError):  # the driver's own stream is closed
            getattr(sys, stream).write(text)
            getattr(sys, stream).flush()


def env_vars(runtime_env: Mapping[str, Any] | None) -> dict[str, str]:
    """The only part of a task's or an actor's `runtime_env` that this backend supports."""
    for key, value in (runtime_env or {}).items():
        if value and key not in ("env_vars", "config", "excludes"):  # the last two only tune others
            raise InvalidRequest(f'runtime_env\'s {key} needs backend="ray"', "runtime_env")
    return dict(variables_of(runtime_env))


def check_program(program: ProgramOptions) -> None:
    """Refuses what this backend does not support of a whole program's `runtime_env`."""
    given = program.runtime_env or {}
    env_vars({key: value for key, value in given.items() if key not in CODE_KEYS})
    ProgramCode.of(given)


@dataclass
class EmbeddedGroups(PlacementGroupManager):
    _client: EmbeddedClient

    def create(self, spec: PlacementGroupSpec) -> PlacementGroupID:
        id = PlacementGroupID(f"{self._client.objects.new_id():024x}")
        urgency = pack_urgency(replace(current_urgency(), deadline=None))
        if not self._client.requests.create_group(id, spec, self._client.namespace, urgency):
            raise group_name_taken(spec.name)
        return id

    def ready(self, group: PlacementGroupHandle) -> ObjectRef:
        packed = self._client.objects.pack(group, "the group")
        with self._client.loop:
            ref = self._client.objects.new(shared=True)
        self._client.requests.watch_group(group.id, ref.id, packed)
        return ref

    def remove(self, group: PlacementGroupHandle) -> None:
        self._client.requests.remove_group(group.id)

    def find(self, name: str) -> PlacementGroupHandle | None:
        return self._client.requests.find_group(self._client.namespace, name)

    def table(self) -> dict[str, dict[str, Any]]:
        return {row[0]: self._row(*row) for row in self._client.requests.list_groups()}

    def _row(self, id: str, spec: PlacementGroupSpec, state: str) -> dict[str, Any]:
        node = node_id() if state == "CREATED" else ""
        return {
            "placement_group_id": id,
            "name": spec.name,
            "bundles": dict(enumerate(map(dict, spec.bundles))),
            "bundles_to_node_id": dict.fromkeys(range(len(spec.bundles)), node),
            "strategy": spec.strategy,
            "state": state,
            "creator": None,
        }


@dataclass
class SingleNodeCluster:
    """Implements `ClusterView` for this machine."""

    _client: EmbeddedClient

    def nodes(self) -> list[dict[str, Any]]:
        return [
            {
                "NodeID": node_id(),
                "Alive": True,
                "alive": True,
                "NodeName": LOOPBACK,
                "Labels": self._client.requests.labels(),
                "NodeManagerAddress": LOOPBACK,
                "NodeManagerHostname": self._client.node,
                "Resources": self._client.resources()[0],
            }
        ]

    def system_config(self) -> dict[str, Any]:
        return self._client.requests.system_config()

    def request(self, bundles: Bundles) -> None:
        self._client.requests.request_resources(bundles)

    def report(self) -> ClusterReport:
        usage, name = usage_of(*self._client.resources()), self._client.node
        node = NodeStatus(id=node_id(), address=LOOPBACK, hostname=name, is_head=True, usage=usage)
        pending, requested = self._client.requests.demand()
        events = [resized({key: total for key, (_, total) in usage.items()})]
        return ClusterReport(nodes=[node], pending=pending, requested=requested, events=events)
