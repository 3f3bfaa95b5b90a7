"""How one machine holds a placement group's bundles."""

from collections import Counter
from collections.abc import Sequence

from headway.scheduling.tasks.resources import UNIT, ResourceDemand, Resources


def fits_one_node(bundles: Sequence[ResourceDemand], strategy: str) -> bool:
    """Whether the strategy allows it, whatever the node has."""
    return strategy != "STRICT_SPREAD" or len(bundles) == 1


def combined(bundles: Sequence[ResourceDemand]) -> ResourceDemand:
    """What to reserve for all of them. Past one GPU, that is whole devices."""
    custom = Counter[str]()
    for bundle in bundles:
        custom.update(dict(bundle.custom))
    gpus = sum(bundle.gpus for bundle in bundles)
    if gpus > UNIT:
        gpus = UNIT * len({device for devices in _pack(bundles) for device in devices})
    return ResourceDemand(
        sum(bundle.cpus for bundle in bundles), gpus, tuple(sorted(custom.items()))
    )


def divide(bundles: Sequence[ResourceDemand], gpus: Sequence[int]) -> list[Resources]:
    """Shares out what `combined` asked for. `gpus` are the devices that it was given."""
    return [
        Resources(bundle, [gpus[device] for device in devices])
        for bundle, devices in zip(bundles, _pack(bundles), strict=True)
    ]


def _pack(bundles: Sequence[ResourceDemand]) -> list[tuple[int, ...]]:
    """Each bundle's devices, counted from 0."""
    ample = Resources(
        ResourceDemand(gpus=sum(-(-bundle.gpus // UNIT) for bundle in bundles) * UNIT)
    )
    return [ample.take_others(ResourceDemand(gpus=bundle.gpus)) for bundle in bundles]
