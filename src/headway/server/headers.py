"""The headers that set a request's urgency."""

from dataclasses import dataclass

from starlette.datastructures import Headers

from headway.exceptions import spelled
from headway.protocols.body import Addressed
from headway.urgency import Urgency, parse_priority


@dataclass(frozen=True)
class UrgencyHeaders:
    priority: float | None
    default: Urgency
    """Holds the deadline, which is fixed when the headers arrive."""

    @classmethod
    def parse(cls, headers: Headers) -> "UrgencyHeaders":
        priority, timeout = headers.get("x-priority"), headers.get("x-timeout")
        with spelled({"priority": "X-Priority", "timeout": "X-Timeout"}):
            return cls(
                parse_priority(_number_or_text(priority)) if priority else None,
                # `override` refuses text, with the message that every other caller gets.
                Urgency().override(timeout=_number_or_text(timeout) if timeout else None),  # type: ignore[arg-type]
            )

    def urgency(self, deployments: float | None, body: Addressed | None = None) -> Urgency:
        """A header wins over the body, and that over the deployment's default priority."""
        default = self.default.override(deployments)
        return (body.urgency(default) if body else default).override(self.priority)


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
