"""The parts of a Responses body that concern stored responses. Only the server can act on them."""

from typing import Annotated

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.parsing import FAIL_FAST, expects
from headway.validation.values import Json

Input = Annotated[str | Annotated[list[Json], FAIL_FAST], expects("a string or a list of items")]


class StateFields(Fields):
    store: bool = False
    previous_response_id: str | None = None


def is_reference(item: object) -> bool:
    """An `item_reference` may leave out its type."""
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return kind == "item_reference" if kind else item.keys() - {"type"} == {"id"}


def first_reference(fields: Json) -> str | None:
    """The path of the first field that names something stored. The body may be unchecked."""
    if fields.get("previous_response_id") is not None:
        return "previous_response_id"
    items = fields["input"] if isinstance(fields.get("input"), list) else []
    return next((f"input[{n}]" for n, item in enumerate(items) if is_reference(item)), None)


def refuse_references(fields: Json) -> None:
    """For a body that has reached a model. The server would have replaced any that it saw."""
    if path := first_reference(fields):
        raise InvalidRequest(
            f"{path} refers to a stored response, which works only over HTTP; in a batch or "
            "through a handle, put the whole conversation in input",
            path,
        )
