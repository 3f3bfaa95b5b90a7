"""The embedded runtime as one process uses it."""

import shutil
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, cast

from headway.exceptions import InvalidRequest, ObjectStoreFullError, RaySystemError
from headway.runtime.backend import ActorInterface, Arguments, RemoteCode, Returns
from headway.runtime.cluster import LOOPBACK, ClusterReport, NodeStatus, Usage, resized, usage_of
from headway.runtime.core.client import CoreClient, name_taken
from headway.runtime.core.driver_config import DriverConfigWatcher, describe_program
from headway.runtime.core.objects import Ref, restore
from headway.runtime.embedded.transport import Sockets
from headway.runtime.loop import Loop
from headway.runtime.options import ActorOptions, TaskOptions
from headway.runtime.placement import (
    PlacementGroupHandle,
    PlacementGroupID,
    PlacementGroupManager,
    PlacementGroupSpec,
    group_name_taken,
)
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import Handlers, MessageLink
from headway.runtime.rpc.messages import ActorSpec, DriverConfig, TaskSpec, pack_urgency
from headway.runtime.rpc.serialization import Parts, Value
from headway.runtime.session import current_backend
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.urgency import Urgency, current_urgency

LARGEST_MESSAGE = 16 << 20
"""The most bytes of a value that goes through a socket because it cannot be stored."""


class Files:
    """Implements `Store`."""

    def __init__(self, address: str, peer_id: int) -> None:
        self._address = address
        self._paths = map(f"{Path(address).parent}/{peer_id:x}-".__add__, map(str, count()))

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        ids = tuple(ref.id for ref in refs)
        if is_message:  # its sender is an event loop, which must not sleep
            try:
                return serialization.wrap(parts, ids, next(self._paths))
            except (ObjectStoreFullError, RaySystemError):
                if sum(len(view) for view, _ in parts) > LARGEST_MESSAGE:
                    raise
                return serialization.wrap(parts, ids, None)
        for seconds in (0.01, 0.1, 0.4):  # refs that were just dropped may be about to make room
            with suppress(ObjectStoreFullError):
                return serialization.wrap(parts, ids, next(self._paths))
            with current_backend().loop:
                pass  # which tells the hub of them
            time.sleep(seconds)
        return serialization.wrap(parts, ids, next(self._paths))

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]:
        client: Any = current_backend()
        with client.loop:
            client.objects.share(ref)
            client.hub.send("keep", ref.id)
        return _restore_stray, (ref.id, self._address)


def _restore_stray(id: int, address: str) -> Ref:
    current_backend(address)  # a process that has no runtime joins the ref's
    return restore(id)


class EmbeddedGroups(PlacementGroupManager):
    def __init__(
        self, client: CoreClient, ask: Callable[..., Any], namespace: str, node: str
    ) -> None:
        self._client = client
        self._ask = ask
        self._namespace = namespace
        self._node = node

    def create(self, spec: PlacementGroupSpec) -> PlacementGroupID:
        id = PlacementGroupID(f"{self._client.objects.new_id():024x}")
        urgency = pack_urgency(replace(current_urgency(), deadline=None))
        if not self._ask("create_group", id, spec, self._namespace, urgency):
            raise group_name_taken(spec.name)
        return id

    def ready(self, group: PlacementGroupHandle) -> ObjectRef:
        packed = self._client.objects.pack(group)
        with self._client.loop:
            ref = self._client.objects.new(shared=True)
        self._ask("await_group", group.id, ref.id, packed)
        return ref

    def remove(self, group: PlacementGroupHandle) -> None:
        self._ask("remove_group", group.id)

    def find(self, name: str) -> PlacementGroupHandle | None:
        return cast(PlacementGroupHandle | None, self._ask("find_group", self._namespace, name))

    def table(self) -> dict[str, dict[str, Any]]:
        return {id: self._row(id, spec, state) for id, spec, state in self._ask("list_groups")}

    def _row(self, id: str, spec: PlacementGroupSpec, state: str) -> dict[str, Any]:
        node = self._node if state == "CREATED" else ""
        return {
            "placement_group_id": id,
            "name": spec.name,
            "bundles": dict(enumerate(map(dict, spec.bundles))),
            "bundles_to_node_id": dict.fromkeys(range(len(spec.bundles)), node),
            "strategy": spec.strategy,
            "state": state,
            "creator": None,
        }


class OneNode:
    """Implements `Cluster`."""

    def __init__(self, ask: Callable[..., Any], name: str, folder: Path) -> None:
        """`ask` puts a question to the hub. `folder` holds the large values."""
        self._ask = ask
        self._name = name
        self._folder = folder

    def nodes(self) -> list[dict[str, Any]]:
        return [
            {
                "NodeID": self._name,
                "Alive": True,
                "NodeManagerAddress": LOOPBACK,
                "NodeManagerHostname": self._name,
                "Resources": {name: total for name, (_, total) in self._usage().items()},
            }
        ]

    def system_config(self) -> dict[str, Any]:
        return dict(self._ask("system_config"))

    def request(self, bundles: Bundles) -> None:
        self._ask("request", bundles)

    def report(self) -> ClusterReport:
        usage = self._usage()
        node = NodeStatus(
            id=self._name, address=LOOPBACK, hostname=self._name, is_head=True, usage=usage
        )
        pending, requested = self._ask("demand")
        events = [resized({name: total for name, (_, total) in usage.items()})]
        return ClusterReport(nodes=[node], pending=pending, requested=requested, events=events)

    def _usage(self) -> Usage:
        """As in Ray, memory counts as used only if it is reserved, and here nothing reserves it."""
        import psutil  # every worker would load it otherwise

        stored = 0
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):  # it has just been freed
                stored += file.stat().st_size
        return usage_of(*self._ask("resources")) | {
            "memory": (0.0, float(psutil.virtual_memory().total)),
            "object_store_memory": (float(stored), float(shutil.disk_usage(self._folder).total)),
            f"node:{LOOPBACK}": (0.0, 1.0),
        }


class EmbeddedClient(CoreClient):
    """Implements `Backend`."""

    is_cluster = False
    is_fixed = True
    refill_seconds = 0.003

    def __init__(
        self,
        loop: Loop,
        connect: Callable[[Handlers, Callable[[], None]], MessageLink],
        address: str,
        peer_id: int,
        program: DriverConfig | str,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """A worker is given its program. Any other process is one, and gives its namespace
        and the `variables` to add to its workers' environment.

        `connect` takes this client's handlers, and what to call if the hub is lost.
        """
        own: Handlers = {}
        hub = connect(own, self.coordinator_lost)
        transport = Sockets(loop, hub, f"{address}-{peer_id:x}")
        super().__init__(loop, own, hub, transport, Files(address, peer_id), address, peer_id)
        self.node = socket.gethostname()
        self.scratch = Path(address).parent
        self.after_shutdown: Callable[[], None] = lambda: None
        self.cluster = OneNode(self._ask, self.node, self.scratch)
        self._variables = dict(variables or {})
        self._answers: dict[int, Any] = {}
        if isinstance(program, str):
            self._watch: DriverConfigWatcher | None = DriverConfigWatcher(
                program, self.objects.new_id
            )
            self._program_id, self._namespace = 0, program
        else:
            self._watch, self._program_id, self._namespace = None, program.id, program.namespace
        self.groups = EmbeddedGroups(self, self._ask, self._namespace, self.node)

    def submit(self, code: RemoteCode, arguments: Arguments, options: TaskOptions) -> Returns:
        spec, function = self._task_spec(code, options), self._export(code)
        packed, inputs = self.objects.pack_arguments(arguments, code.name)
        urgency = options.urgency()
        with self.loop:
            outputs = self._outputs(spec.returns, urgency, shared=True)
            task = self._describe_task(spec, function, packed, inputs, urgency)
            self.hub.send("submit", outputs[0].id, *task)
            return self._returns(outputs, spec.returns, routed=False)

    def create_actor(
        self,
        code: RemoteCode,
        arguments: Arguments,
        options: ActorOptions,
        interface: ActorInterface,
    ) -> tuple[ObjectRef, ActorInterface]:
        variables = env_vars(options.runtime_env)
        cls = self._export(code)
        packed, inputs = self.objects.pack_arguments(arguments, code.name)
        name = (options.namespace or self._namespace, options.name) if options.name else None
        detached = options.lifetime == "detached"
        spec = ActorSpec(interface, name, detached, options.max_restarts, options.max_concurrency)
        with self.loop:
            actor_id = self.objects.new_id()
            creation = TaskSpec(code.name, options.demand)
            task = self._describe_task(creation, cls, packed, inputs, options.urgency())
            if options.environment or variables:
                task = (*task[:-1], self._own_program(options, variables))
        found = self._ask("create_actor", actor_id, spec, *task)
        actor = self._actor(found)
        if found[0] != actor_id and not options.get_if_exists:
            raise name_taken(options.name)
        return actor

    def find_actor(
        self, name: str, namespace: str | None
    ) -> tuple[ObjectRef, ActorInterface] | None:
        found = self._ask("find_actor", (namespace or self._namespace, name))
        return self._actor(found) if found else None

    def kill(self, actor: ObjectRef, *, no_restart: bool) -> None:
        self._ask("kill", self.objects.own(actor).id, no_restart)

    def resources(self) -> tuple[dict[str, float], dict[str, float]]:
        return cast(tuple[dict[str, float], dict[str, float]], self._ask("resources"))

    def environment(self) -> DriverConfig:
        return _with(self._variables, describe_program(0, self._namespace))

    def run_without_runtime_env(self, function: Callable[[], object]) -> None:
        function()

    def shutdown(self) -> None:
        with self.loop:
            self.loop.poll()  # for the workers' last output
            self.coordinator_lost()
        self.loop.close()
        self.after_shutdown()

    def abandon(self) -> None:
        self.loop.abandon()

    def on_answer(self, question: int, answer: object) -> None:
        self._answers[question] = answer
        self.loop.notify()

    def on_output(self, stream: str, text: str) -> None:
        try:
            getattr(sys, stream).write(text)
            getattr(sys, stream).flush()
        except (AttributeError, OSError, ValueError):
            pass  # this program's own output is closed

    def _describe_task(
        self,
        spec: TaskSpec,
        code: Ref,
        packed: serialization.Value,
        inputs: list[Ref],
        urgency: Urgency,
    ) -> tuple[Any, ...]:
        if self._watch and (program := self._watch.changed()):
            self._program_id = program.id
            self.hub.send("program", _with(self._variables, program))
        input_ids = [code.id]
        for ref in inputs:
            self.objects.share(ref)
            input_ids.append(ref.id)
        if inputs and urgency.is_set:
            self.waits.donate(inputs, urgency.priority)
        return spec, packed, tuple(input_ids), pack_urgency(urgency), self._program_id

    def _own_program(self, options: ActorOptions, variables: dict[str, str]) -> int:
        """For an actor that is set up unlike its maker."""
        base: DriverConfig = options.environment or self.environment()
        program = _with(variables, base._replace(id=self.objects.new_id()))
        self.hub.send("actors_program", program, options.lifetime == "detached")
        return program.id

    def _actor(self, found: tuple[int, ActorInterface]) -> tuple[ObjectRef, ActorInterface]:
        """The hub held the actor for this process when it answered."""
        actor_id, interface = found
        with self.loop:
            ref = self.objects.borrow(actor_id)
            self.hub.send("release", actor_id)
        return ref, interface

    def _ask(self, kind: str, *arguments: Any) -> Any:
        with self.loop:
            question = self.objects.new_id()
            self.hub.send(kind, question, *arguments)
        self.loop.wait(lambda: question in self._answers or not self._connected)
        self._require_hub()
        return self._answers.pop(question)


def env_vars(runtime_env: Mapping[str, Any] | None) -> dict[str, str]:
    """The only part of a `runtime_env` that works here."""
    for key in (runtime_env or {}).keys() - {"env_vars"}:
        raise InvalidRequest(f'runtime_env\'s {key} needs backend="ray"', "runtime_env")
    return dict((runtime_env or {}).get("env_vars", {}))


def _with(variables: dict[str, str], program: DriverConfig) -> DriverConfig:
    return program._replace(environment=program.environment | variables)
