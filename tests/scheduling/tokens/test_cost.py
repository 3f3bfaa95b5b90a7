import random

import pytest

from headway.scheduling.tokens.cost import ONE_TOKEN, StepShape
from tests.scheduling.tokens.simulation import calibrated, true_seconds


def decodes(count, context):
    shape = StepShape()
    for _ in range(count):
        shape = shape.plus(context, 1, 1)
    return shape


def trained(seconds=true_seconds, stall_every=0):
    model, rng = calibrated(seconds), random.Random(0)
    for step in range(1, 2000):
        shape = decodes(rng.choice([1, 1, 2, 4, 16]), rng.randrange(4000))
        if step % 5 == 0:
            shape = shape.plus(rng.randrange(4000), rng.randrange(1, 100), 0)
        stall = 50 if stall_every and step % stall_every == 0 else 1
        model.observe(shape, seconds(shape) * rng.uniform(0.95, 1.05) * stall)
    return model


SHAPES = [
    ONE_TOKEN,
    decodes(4, 100),
    decodes(4, 4000),
    decodes(16, 200),
    StepShape().plus(3000, 64, 1),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_learns_the_cost_of_rows_and_of_context(shape):
    assert trained().predict(shape) == pytest.approx(true_seconds(shape), rel=0.06)


@pytest.mark.parametrize("shape", SHAPES)
def test_stalls_are_not_believed(shape):
    assert trained(stall_every=53).predict(shape) == pytest.approx(true_seconds(shape), rel=0.1)


def test_it_fits_a_device_on_which_rows_are_nearly_free():
    def seconds(shape):
        return 0.001 + 4e-6 * shape.rows + 1e-8 * shape.context

    model = trained(seconds)
    for shape in SHAPES:
        assert model.predict(shape) == pytest.approx(seconds(shape), rel=0.06)


def test_a_change_in_the_machines_speed_leaves_the_ratios_alone():
    model, one, four = trained(), decodes(1, 100), decodes(4, 100)
    before = model.predict(four) / model.predict(one)
    for _ in range(100):
        model.observe(one, 2 * true_seconds(one))
    assert model.predict(one) == pytest.approx(2 * true_seconds(one), rel=0.02)
    assert model.predict(four) / model.predict(one) == pytest.approx(before, rel=0.02)


def test_wild_timings_never_make_more_work_cheaper_or_any_work_free():
    model, rng = calibrated(), random.Random(0)
    for _ in range(2000):
        model.observe(
            StepShape().plus(rng.randrange(999), rng.randrange(1, 99), 1), rng.random() ** 8
        )
        predictions = [model.predict(StepShape().plus(50, rows, 1)) for rows in (1, 3, 9, 70, 300)]
        assert predictions[0] > 0
        assert predictions == sorted(predictions)
