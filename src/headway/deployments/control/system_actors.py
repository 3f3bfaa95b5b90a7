"""The system's own actors and calls, which have no urgency of a user's."""

import secrets
from collections.abc import Callable
from contextvars import Context
from typing import Any, Literal, cast

from headway.deployments.control.saved_state import SavedState
from headway.runtime.backend import ActorInterface, Code
from headway.runtime.options import ActorOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import ControlOptions
from headway.runtime.session import current_backend

NAMESPACE = "headway.serve"
CONTROLLER = "controller"
_OPTIONS = ControlOptions(max_task_retries=3)
"""A call is sent again after its actor's restart, but not for ever, in case it was the cause."""


def control(actor: ObjectRef, method: str, *args: Any) -> ObjectRef:
    return cast(ObjectRef, current_backend().call(actor, method, (args, {}), _OPTIONS))


def when_answered(answer: ObjectRef, callback: Callable[[ObjectRef], None]) -> None:
    """`callback` runs under the loop's lock. No task counts as waiting meanwhile."""
    current_backend().subscribe(answer, lambda: callback(answer))


def start_actor(cls: type, args: tuple[Any, ...], options: ActorOptions, label: str) -> ObjectRef:
    create, interface = current_backend().create_actor, ActorInterface(label, {})
    actor, _ = Context().run(create, Code(label, cls), (args, {}), options, interface)
    return actor


def shared_actor(cls: type, name: str, node: Literal["head", "here"]) -> ObjectRef:
    """The runtime's one actor of this name, which outlives the program that starts it.

    It is restarted whenever it dies, and each of its lives is given the same `SavedState`.
    """
    options = ActorOptions(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        pinned=node,
    )
    return start_actor(cls, (SavedState(f"{name}-{secrets.token_hex(8)}"),), options, name)


def find_actor(name: str) -> ObjectRef | None:
    found = current_backend().find_actor(name, NAMESPACE)
    return found and found[0]
