"""A served model, as /v1/models lists it and as requests name it."""

import time
from dataclasses import dataclass, field

from headway.protocols.engine import Engine
from headway.protocols.openai.errors import ModelNotFound
from headway.protocols.parsing import Json


@dataclass(frozen=True)
class ServedModel:
    name: str
    engine: Engine
    created: int = field(default_factory=lambda: int(time.time()))

    def check_name(self, name: str | None) -> None:
        """A request may leave the model out, but may not name another."""
        if name and name != self.name:
            raise ModelNotFound(
                f"the model {name!r:.200} is not served here; use {self.name!r}", "model"
            )

    def card(self) -> Json:
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "headway",
            "max_model_len": self.engine.frontend.max_model_len,
        }
