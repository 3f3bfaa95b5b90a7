"""How one machine holds a placement group's bundles."""

from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.tasks.resources import (
    UNIT,
    ResourceDemand,
    ResourcePool,
    combine_bundles,
    divide_bundles,
)


@given(st.lists(st.sampled_from([0, 0.25, 0.5, 0.75, 1, 2]), min_size=1, max_size=6))
def test_every_bundle_gets_its_gpus_from_those_reserved_and_none_is_overbooked(shares):
    bundles, machine = (
        [ResourceDemand.of(1, share, {"disk": 1}) for share in shares],
        ResourceDemand(gpus=16 * UNIT),
    )
    whole = combine_bundles(bundles)
    assert (whole.cpus, whole.custom) == (len(shares) * UNIT, (("disk", len(shares) * UNIT),))
    resources = ResourcePool(machine)
    resources.take_non_cpu(
        ResourceDemand(gpus=UNIT)
    )  # so that a device's index is not its position
    booked = dict.fromkeys(reserved := resources.take_non_cpu(ResourceDemand(gpus=whole.gpus)), 0)
    for bundle, part in zip(bundles, divide_bundles(bundles, reserved), strict=True):
        assert part.has_non_cpu(bundle)
        for device in part.take_non_cpu(bundle):
            booked[device] += min(bundle.gpus, UNIT)
    assert sum(booked.values()) == sum(shares) * UNIT
    assert all(amount <= min(whole.gpus, UNIT) for amount in booked.values())
