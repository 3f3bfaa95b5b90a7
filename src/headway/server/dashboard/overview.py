"""What `/dashboard/data` answers. Only the page reads it, so its shape is no promise."""

import asyncio
import secrets
import time
from zlib import crc32

import headway
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import RoutingTable
from headway.device.timeline import Timeline, tag_of
from headway.hosting.catalogue import Catalogue, served_cards
from headway.jobs.service import JobService
from headway.protocols.parsing import Json
from headway.server.dashboard.devices import gather_timelines
from headway.server.dashboard.jobs import describe_job
from headway.server.dashboard.load import Load
from headway.server.metrics import Metrics


class Overview:
    def __init__(self, directory: RoutingTableCache, jobs: JobService, metrics: Metrics) -> None:
        self._directory = directory
        self._catalogue = Catalogue(directory)
        self._jobs = jobs
        self._load = Load(metrics)
        self._run = secrets.token_hex(8)  # by which a page knows that the server has restarted

    async def read(self, seconds: float) -> Json:
        """Has the devices' turns of the last `seconds`. The page keeps the earlier ones."""
        load, timelines = await asyncio.gather(
            self._load.read(), gather_timelines(self._directory, seconds)
        )
        table = self._directory.table
        return {
            "version": headway.__version__,
            "run": self._run,
            "now": time.monotonic(),
            "date": time.time(),
            "is_able": self._catalogue.is_able(),
            "problem": table.status["problem"],
            "deaths": table.status["deaths"],
            "apps": [
                {"name": name, "route": each.style and each.route_prefix, "flow": each.flow}
                for name, each in table.entrances.items()
            ],
            "deployments": [
                each | {"tag": tag_of(each["app"], each["name"])}
                for each in table.status["deployments"]
            ],
            "models": [model.listing() for model in self._catalogue.models.values()],
            "upstream_models": _upstream_models(table),
            "devices": list(map(_device, timelines)),
            "jobs": list(map(describe_job, self._jobs.recent())),
            "older_jobs": self._jobs.num_older,
            "load": load,
        }


def _upstream_models(table: RoutingTable) -> list[Json]:
    return [
        {"tag": tag_of(key.app, key.deployment), "id": id, "description": card["description"]}
        for id, (key, card) in served_cards(table).items()
        if card["kind"] is None
    ]


def _device(timeline: Timeline) -> Json:
    return {
        "id": crc32(ascii((timeline.host, timeline.path)).encode()),
        "host": timeline.host,
        "name": timeline.device,
        "now": timeline.now,
        "known_from": timeline.known_from,
        "tags": timeline.tags,
        "turns": timeline.turns,
    }
