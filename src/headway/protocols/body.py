"""What every model route's body has."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from headway.protocols.openai.unsupported import Unsupported, refuse_unsupported
from headway.protocols.parsing import expects
from headway.urgency import Priority, Urgency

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
        refuse_unsupported(value, cls.unsupported)
        return {
            name: value[name]
            for own, field in cls.model_fields.items()
            if value.get(name := field.alias or own) is not None
            and (value[name] != [] or field.is_required())
        }


class Addressed(Fields):
    """What a server must read of a request to pass it on."""

    model: str | None = None
    priority: Annotated[Priority, expects("a number, or a priority's name")] | None = None
    service_tier: str | None = None

    def urgency(self, default: Urgency) -> Urgency:
        """`default`, at the priority that this body asks for, if it asks for one."""
        if self.priority is None and self.service_tier is not None:
            return default.override(_TIER_PRIORITIES.get(self.service_tier, "normal"))
        return default.override(self.priority)


class Body(Addressed):
    """A request to a model."""

    @property
    def has_grammar(self) -> bool:
        """Whether `prepare` may take long, however small the body is."""
        return False

    @abstractmethod
    def prepare(self, frontend: Any, urgency: Urgency) -> Any:
        """Checks and tokenises the body. Returns the work for the engine, or the reply if there is
        none. Blocks for as long as tokenising takes, and raises `InvalidRequest`."""
