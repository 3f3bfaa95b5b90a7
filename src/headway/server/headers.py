"""A request's urgency, from its headers and its key."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from headway.exceptions import renamed_fields
from headway.protocols.body import Addressed
from headway.server.callers import caller_of
from headway.urgency import Urgency, parse_priority


@dataclass(frozen=True)
class UrgencyHeaders:
    priority: float | None
    keys_priority: float | None
    default: Urgency
    """Holds the key's tenant and limit, and the deadline, which counts from the headers."""

    @classmethod
    def parse(cls, scope: Scope) -> "UrgencyHeaders":
        headers, caller = Headers(scope=scope), caller_of(scope)
        priority, timeout = headers.get("x-priority"), headers.get("x-timeout")
        with renamed_fields({"priority": "X-Priority", "timeout": "X-Timeout"}):
            return cls(
                parse_priority(_number_or_text(priority)) if priority else None,
                caller.priority,
                # `override` refuses text, with the message that every other caller gets.
                caller.urgency().override(timeout=_number_or_text(timeout) if timeout else None),  # type: ignore[arg-type]
            )

    def urgency(self, deployments: float | None, body: Addressed | None = None) -> Urgency:
        """A header wins over the body, the body over the key, and the key over the deployment."""
        default = self.default.override(deployments).override(self.keys_priority)
        return (body.urgency(default) if body else default).override(self.priority)


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
