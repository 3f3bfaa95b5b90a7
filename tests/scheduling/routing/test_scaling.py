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


def test_factors_shorten_each_step_but_never_stall_it():
    at_once = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 1}
    config = AutoscalingConfig(
        min_replicas=0, max_replicas=20, upscaling_factor=0.5, smoothing_factor=0.01, **at_once
    )
    assert follow(config, [18] * 5) == [5, 7, 8, 9, 9]
    assert follow(config, [0] * 4, replicas=3) == [2, 1, 0, 0]
    eager = AutoscalingConfig(min_replicas=0, max_replicas=20, downscaling_factor=9, **at_once)
    assert follow(eager, [4], replicas=9) == [1]  # never to zero under load


def test_the_load_may_be_the_peak_of_the_period():
    config = AutoscalingConfig(
        max_replicas=9, downscale_delay_s=0, look_back_period_s=3, aggregation_function="max"
    )
    assert follow(config, [8, 0, 0, 0], replicas=4) == [4, 4, 4, 1]
