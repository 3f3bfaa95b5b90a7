"""CPUs, GPUs and custom resources: what work asks for, and what a machine or a bundle has free."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple, TypeVar

UNIT = 10_000
"""Amounts are fixed-point integers, with this many to a resource, so fractions add up exactly."""

B = TypeVar("B")


class BundleRef(NamedTuple):
    """Where in a placement group work must run."""

    group: int
    bundle: int
    """The bundle's index, or -1 for any."""

    def among(self, bundles: Sequence[B]) -> Sequence[B]:
        return bundles if self.bundle < 0 else bundles[self.bundle : self.bundle + 1]


class ResourceDemand(NamedTuple):
    """What a task or an actor needs, in `UNIT`s."""

    cpus: int = 0
    gpus: int = 0
    custom: tuple[tuple[str, int], ...] = ()
    place: BundleRef | None = None

    @staticmethod
    def of(cpus: float, gpus: float, custom: Mapping[str, float]) -> "ResourceDemand":
        amounts = sorted((name, round(amount * UNIT)) for name, amount in custom.items() if amount)
        return ResourceDemand(round(cpus * UNIT), round(gpus * UNIT), tuple(amounts))

    @staticmethod
    def named(amounts: Mapping[str, float]) -> "ResourceDemand":
        """The inverse of `amounts`."""
        custom = dict(amounts)
        return ResourceDemand.of(custom.pop("CPU", 0), custom.pop("GPU", 0), custom)

    def amounts(self) -> dict[str, float]:
        named = [("CPU", self.cpus), ("GPU", self.gpus), *self.custom]
        return {name: amount / UNIT for name, amount in named if amount}


class ResourcePool:
    """A machine's or a bundle's resources. Only bulk tasks' CPUs are lent to more urgent tasks."""

    def __init__(self, total: ResourceDemand, devices: Sequence[int] | None = None) -> None:
        """`devices` are the machine's indices of a bundle's GPUs."""
        self.total = total
        self.free_cpus = total.cpus
        """Below zero while CPUs are lent, or just after blocked tasks have woken."""
        self.actor_cpus = 0
        """The CPUs that actors hold, which will not come free by waiting."""
        self.bulk_cpus = 0
        self.lendable_cpus: float = inf
        """A bound on the bulk tasks' CPUs that may be lent."""
        indices = range(-(-total.gpus // UNIT)) if devices is None else devices
        self._gpus = dict.fromkeys(indices, min(total.gpus, UNIT))  # the free part of each GPU
        self._custom = dict(total.custom)

    def resize(self, total: ResourceDemand) -> None:
        """Changes the CPUs and custom resources. What is held stays held."""
        self.free_cpus += total.cpus - self.total.cpus
        for sign, amounts in ((-1, self.total.custom), (+1, total.custom)):
            for name, amount in amounts:
                self._custom[name] = self._custom.get(name, 0) + sign * amount
        self.total = total

    def available(self) -> ResourceDemand:
        cpus, gpus = max(0, self.free_cpus), sum(self._gpus.values())
        return ResourceDemand(cpus, gpus, tuple(self._custom.items()))

    def could_fit(self, demand: ResourceDemand) -> bool:
        """Whether the demand would fit if everything were free."""
        total = self.total
        if demand.cpus > total.cpus or demand.gpus > total.gpus:
            return False
        return not demand.custom or all(
            amount <= dict(total.custom).get(name, 0) for name, amount in demand.custom
        )

    def has_cpus(self, demand: ResourceDemand, *, bulk: bool) -> bool:
        lent = min(self.bulk_cpus, self.lendable_cpus) if self.bulk_cpus and not bulk else 0
        return demand.cpus <= max(0, self.free_cpus + lent)

    def could_gather(self, demand: ResourceDemand) -> bool:
        """Whether the demand's CPUs would be free once the running tasks have ended."""
        return demand.cpus <= self.total.cpus - self.actor_cpus

    def has_non_cpu(self, demand: ResourceDemand) -> bool:
        if demand.gpus and not self._choose_gpus(demand.gpus):
            return False
        return not demand.custom or all(n <= self._custom.get(name, 0) for name, n in demand.custom)

    def change_cpus(self, taken: int, *, bulk: bool) -> None:
        """Takes CPUs, or gives them back if `taken` is negative."""
        self.free_cpus -= taken
        if bulk:
            self.bulk_cpus += taken

    def take_non_cpu(self, demand: ResourceDemand) -> tuple[int, ...]:
        """Returns the indices of the GPUs taken."""
        gpus = self._choose_gpus(demand.gpus) if demand.gpus else ()
        self._change_non_cpu(demand, gpus, -1)
        return gpus

    def release_non_cpu(self, demand: ResourceDemand, gpus: tuple[int, ...]) -> None:
        self._change_non_cpu(demand, gpus, +1)

    def _change_non_cpu(self, demand: ResourceDemand, gpus: tuple[int, ...], sign: int) -> None:
        for index in gpus:
            self._gpus[index] += sign * min(demand.gpus, UNIT)
        for name, amount in demand.custom:
            self._custom[name] += sign * amount

    def _choose_gpus(self, amount: int) -> tuple[int, ...]:
        """Whole devices, or the fullest one that has room for a fraction. Empty if none will do."""
        share, count = min(amount, UNIT), max(1, amount // UNIT)
        roomy = sorted((free, index) for index, free in self._gpus.items() if free >= share)
        return tuple(index for _, index in roomy[:count]) if len(roomy) >= count else ()


def fits_one_node(bundles: Sequence[ResourceDemand], strategy: str) -> bool:
    """Whether the strategy allows all the bundles on one node, whatever that node has."""
    return strategy != "STRICT_SPREAD" or len(bundles) == 1


def combine_bundles(bundles: Sequence[ResourceDemand]) -> ResourceDemand:
    """What one machine must reserve for a placement group. Above one GPU, that is whole GPUs."""
    custom = Counter[str]()
    for bundle in bundles:
        custom.update(dict(bundle.custom))
    cpus, gpus = sum(bundle.cpus for bundle in bundles), sum(bundle.gpus for bundle in bundles)
    if gpus > UNIT:
        gpus = UNIT * len({device for devices in _pack(bundles) for device in devices})
    return ResourceDemand(cpus, gpus, tuple(sorted(custom.items())))


def divide_bundles(bundles: Sequence[ResourceDemand], gpus: Sequence[int]) -> list[ResourcePool]:
    """Splits the reservation from `combine_bundles`, which got `gpus`, into a pool a bundle."""
    return [
        ResourcePool(bundle, [gpus[device] for device in devices])
        for bundle, devices in zip(bundles, _pack(bundles), strict=True)
    ]


def _pack(bundles: Sequence[ResourceDemand]) -> list[tuple[int, ...]]:
    """Each bundle's devices, counted from 0."""
    devices = sum(-(-bundle.gpus // UNIT) for bundle in bundles)  # as if none were shared
    ample = ResourcePool(ResourceDemand(gpus=devices * UNIT))
    return [ample.take_non_cpu(ResourceDemand(gpus=bundle.gpus)) for bundle in bundles]
