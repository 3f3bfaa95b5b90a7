"""The autoscaler, on a fake clock."""

from headway.scheduling.routing.scaling import Autoscaler, AutoscalingConfig


def follow(config, loads, replicas=1):
    scaler = Autoscaler()
    return [
        replicas := scaler.decide(config, replicas, load, now) for now, load in enumerate(loads)
    ]


def test_scaling_waits_out_its_delays_but_leaves_zero_at_once():
    config = AutoscalingConfig(
        min_replicas=0, max_replicas=4, upscale_delay_s=2, downscale_delay_s=3, look_back_period_s=1
    )
    assert follow(config, [6, 6, 2, 6, 6, 6, 99, 99, 99]) == [1, 1, 1, 1, 1, 3, 4, 4, 4]
    assert follow(config, [0, 0, 0.01, 0, 0, 0, 0, 0, 0.01]) == [1, 1, 1, 1, 1, 1, 0, 0, 1]
