"""What passes between a split model's scheduler and its stages."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headway.exceptions import HeadwayError
from headway.llm.stage import Work
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.limits import Capacity
from headway.scheduling.roll import Roll
from headway.urgency import DEFAULT_URGENCY, Urgency


class Welcome(NamedTuple):
    """A stage's first report to a scheduler that has attached."""

    capacity: Capacity
    description: str
    device: str
    """Equal for stages that take turns."""


class Parcel(NamedTuple):
    owner: int
    """The scheduler's replica. A stage may still get parcels of one that it served earlier."""
    serial: int
    """Of the roll. A newer one's is greater."""
    roll: Roll
    work: Sequence[Work]


class CallOptions(MethodOptions):
    """A step's urgency is on its roll, so the calls themselves all have the same."""

    def urgency(self) -> Urgency:
        return DEFAULT_URGENCY


def call(stage: ObjectRef, method: str, *arguments: Any, streams: bool = False) -> Any:
    options = CallOptions(num_returns="streaming" if streams else 1)
    return current_backend().call(stage, method, (arguments, {}), options)


def send(stage: ObjectRef, parcel: Parcel, when_lost: Callable[[], object]) -> None:
    """`when_lost` runs on any thread."""

    def check() -> None:
        try:
            receipt._result()
        except HeadwayError:
            when_lost()

    try:
        receipt = call(stage, "take", parcel)
    except HeadwayError:
        when_lost()
    else:
        current_backend().subscribe(receipt, check)
