"""The embedded runtime as one process uses it."""

import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from headway.exceptions import InvalidRequest
from headway.runtime.backend import ActorInterface, Arguments, RemoteCode, Returns
from headway.runtime.core.client import CoreClient, name_taken
from headway.runtime.core.driver_config import DriverConfigWatcher, describe_program
from headway.runtime.core.objects import Ref
from headway.runtime.embedded.cluster import OneNode
from headway.runtime.embedded.groups import EmbeddedGroups
from headway.runtime.embedded.store import Files
from headway.runtime.embedded.transport import Sockets
from headway.runtime.loop import Loop
from headway.runtime.options import ActorOptions, TaskOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import Handlers, MessageLink
from headway.runtime.rpc.messages import ActorSpec, DriverConfig, TaskSpec, pack_urgency
from headway.urgency import Urgency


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
