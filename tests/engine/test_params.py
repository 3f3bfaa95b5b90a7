import pickle

import numpy as np
import pytest

from headway.engine.options import EngineOptions
from headway.engine.params import SamplingParams
from headway.exceptions import InvalidRequest

NAN, INFINITY = float("nan"), float("inf")

BAD_VALUES = {
    "n": [0, 129, 1.5, True, None, "2"],
    "max_tokens": [-1, 2.0, NAN, 10**30],
    "temperature": [-0.1, 101, NAN, INFINITY, "0.5", True, 10**400],
    "top_k": [-2, 0.5],
    "top_p": [-0.1, 1.1, NAN],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, 1e-30, 1e30, NAN],
    "presence_penalty": [-2.1, 2.1, None],
    "frequency_penalty": [-2.1, 2.1, NAN],
    "logit_bias": [[1], {"1": 1}, {-1: 1}, {1: 101}, {1: NAN}, {1: -INFINITY}, {1: "1"}],
    "seed": [1.5, "1", 2**64],
    "stop": [1, [1], b"x", {"a": 1}, ["a"] * 65, "a" * 1025],
    "stop_token_ids": [1, [-1], [1.0], ["1"], [True]],
    "ignore_eos": [1, "false", None],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [-1, 21],
}


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value_is_refused_and_its_field_named(field):
    for value in BAD_VALUES[field]:
        with pytest.raises(InvalidRequest, match=f"^{field} must .*; got .{{1,60}}$") as caught:
            SamplingParams(**{field: value})
        assert caught.value.field == field


def test_a_refusal_gives_the_limit_and_the_value():
    with pytest.raises(InvalidRequest) as caught:
        SamplingParams(top_p=1.5)
    assert str(caught.value) == "top_p must be a number from 0 to 1; got 1.5"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 128),
        ("max_tokens", 0),
        ("max_tokens", None),
        ("temperature", 1e-300),
        ("top_k", -1),
        ("top_p", 0),
        ("min_p", 1),
        ("seed", -1),
        ("logprobs", 0),
        ("logit_bias", {0: -100}),
    ],
)
def test_edge_values_are_accepted(field, value):
    assert getattr(SamplingParams(**{field: value}), field) == value


def test_numpy_numbers_become_plain_ones():
    params = SamplingParams(seed=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.arange(1))
    assert repr(params) == repr(SamplingParams(seed=3, top_p=0.5, stop_token_ids=[0]))


@pytest.mark.parametrize(
    ("stop", "strings"), [("end", ("end",)), (["a", "", "b"], ("a", "b")), ("", ()), ([], ())]
)
def test_stop_takes_one_string_or_many(stop, strings):
    assert SamplingParams(stop=stop).stop == strings


def test_changing_an_argument_afterwards_changes_nothing():
    stop, logit_bias = ["a"], {1: 1.0}
    params = SamplingParams(stop=stop, logit_bias=logit_bias)
    stop.append("b")
    logit_bias[2] = NAN
    assert params == SamplingParams(stop="a", logit_bias={1: 1.0})


def test_params_survive_pickling():
    params = SamplingParams(stop="a", logit_bias={1: 1.0}, seed=3)
    assert pickle.loads(pickle.dumps(params)) == params


def test_an_engine_takes_numpy_numbers_as_options():
    options = EngineOptions(max_num_seqs=np.int64(4), max_slowdown=np.float32(1.5))
    assert (repr(options.max_num_seqs), repr(options.max_slowdown)) == ("4", "1.5")
