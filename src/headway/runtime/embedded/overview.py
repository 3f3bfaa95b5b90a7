"""The hub's answers about the machine as a whole."""

from collections.abc import Mapping
from typing import Any

from headway.runtime.embedded.directory import Peer
from headway.runtime.embedded.reservations import Reservations
from headway.runtime.embedded.task_record import TaskRecord
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.scheduler import TaskScheduler


class Overview:
    def __init__(
        self,
        scheduler: TaskScheduler[TaskRecord],
        reservations: Reservations,
        system_config: Mapping[str, Any],
    ) -> None:
        self._scheduler = scheduler
        self._reservations = reservations
        self._system_config = dict(system_config)
        self._requested = Bundles()

    def on_resources(self, peer: Peer, question: int) -> None:
        resources = self._scheduler.resources
        peer.link.send(
            "answer", question, (resources.total.amounts(), resources.available().amounts())
        )

    def on_demand(self, peer: Peer, question: int) -> None:
        pending = Bundles(self._scheduler.backlog()) - self._reservations.backlog()
        peer.link.send("answer", question, (pending, self._requested))

    def on_request(self, peer: Peer, question: int, bundles: Bundles) -> None:
        self._requested = bundles
        peer.link.send("answer", question, None)

    def on_system_config(self, peer: Peer, question: int) -> None:
        peer.link.send("answer", question, self._system_config)
