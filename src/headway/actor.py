"""What Ray has under `ray.actor`."""

from typing import NoReturn

from headway.runtime import session
from headway.runtime.api.remote import ActorClass, ActorHandle, ActorMethod, method

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor", "method"]


def exit_actor() -> NoReturn:
    """Ends this actor without a restart, once its other running calls have finished. This call,
    and those that have not started, raise `ActorDiedError`."""
    end = session.is_initialized() and session.current_backend().end_own_actor
    if not end:
        raise TypeError("exit_actor ends the actor whose method calls it, and this is not an actor")
    end()
    raise SystemExit(0)
