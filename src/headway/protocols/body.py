"""The base classes of request bodies."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from headway.exceptions import InvalidRequest
from headway.protocols.billing_header import without_billing_header
from headway.protocols.parsing import expects
from headway.urgency import Priority, Urgency

Unsupported = Mapping[str, tuple[object, ...]]
"""Fields to refuse, each with its harmless values. Null and an empty list are always harmless."""

_TIER_PRIORITIES = {"priority": "interactive", "fast": "interactive", "flex": "bulk"}


class Fields(BaseModel):
    """A JSON object. Unknown fields are ignored, and null or an empty list means the default."""

    model_config = ConfigDict(strict=True, frozen=True)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        _refuse_unsupported(value, cls.unsupported)
        return {
            name: value[name]
            for own, field in cls.model_fields.items()
            if value.get(name := field.alias or own) is not None
            and (value[name] != [] or field.is_required())
        }


class RoutingFields(Fields):
    """All that the server reads of a body."""

    model: str | None = None
    priority: Annotated[Priority, expects("a number, or a priority's name")] | None = None
    service_tier: str | None = None

    def urgency(self, default: Urgency) -> Urgency:
        """`default`, at the priority that this body asks for, if it asks for one."""
        if self.priority is None and self.service_tier is not None:
            return default.override(_TIER_PRIORITIES.get(self.service_tier, "normal"))
        return default.override(self.priority)


class Body(RoutingFields):
    @model_validator(mode="before")
    @classmethod
    def _without_billing_header(cls, value: object) -> object:
        return without_billing_header(value) if isinstance(value, dict) else value

    @property
    def has_grammar(self) -> bool:
        """Whether `prepare` may take long, however small the body is."""
        return False

    @abstractmethod
    def prepare(self, input_processor: Any, urgency: Urgency) -> Any:
        """Checks and tokenises the body. Returns the work for the engine, or the reply if there is
        none. Blocks for as long as tokenising takes, and raises `InvalidRequest`."""


def _refuse_unsupported(body: Mapping[str, object], unsupported: Unsupported) -> None:
    for field, neutral in unsupported.items():
        value = body.get(field)
        if value is None or value == [] or value in neutral:
            continue
        if field == "best_of" and value == body.get("n"):  # the best n of n are all of them
            continue
        instead = f", or send {json.dumps(neutral[0])}" if neutral else ""
        raise InvalidRequest(f"{field} is not supported; leave it out{instead}", field)
