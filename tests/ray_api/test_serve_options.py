"""A deployment's options, and what its code can find out about them."""

import json
import logging

import pytest

from tests.runtime.conftest import eventually

NO_CPU = {"num_cpus": 0}


class Shop:
    def __call__(self):
        return "open"


def test_a_deployment_shows_its_options(serve, load):
    plain = serve.deployment(Shop)
    assert (plain.name, plain.func_or_class, repr(plain)) == ("Shop", Shop, "Deployment(name=Shop)")
    assert (plain.num_replicas, plain.max_ongoing_requests, plain.max_queued_requests) == (1, 5, -1)
    assert plain.user_config is plain.logging_config is None

    options = {
        "name": "Store",
        "num_replicas": 3,
        "max_ongoing_requests": 7,
        "max_queued_requests": 9,
        "user_config": {"tax": 1},
        "ray_actor_options": {"num_cpus": 0.5},
    }
    changed = plain.options(**options, logging_config={"log_level": 10})
    assert {name: getattr(changed, name) for name in options} == options
    assert changed.logging_config["log_level"] == "DEBUG"
    assert plain.num_replicas == 1
    cleared = changed.options(user_config=None, logging_config=None, num_replicas=None)
    assert (cleared.user_config, cleared.logging_config, cleared.num_replicas) == (None, None, 3)

    as_text = plain.options(num_replicas="2", max_ongoing_requests=3.0, name="4", user_config="5")
    assert (as_text.num_replicas, as_text.max_ongoing_requests) == (2, 3)
    assert (as_text.name, as_text.user_config) == ("4", "5")

    scaling = load("serve.config").AutoscalingConfig(
        max_replicas=4, upscaling_factor=0.5, metrics_interval_s=1, aggregation_function="max"
    )
    harmless = {"graceful_shutdown_wait_loop_s": 1, "rolling_update_percentage": 0.5}
    assert serve.deployment(autoscaling_config=scaling, **harmless)(Shop).name == "Shop"


def test_a_wrong_option_raises_rays_class(serve):
    for options, error in [
        ({"colour": "red"}, TypeError),
        ({"name": 7}, TypeError),
        ({"version": "1"}, ValueError),
        ({"num_replicas": 0}, ValueError),
        ({"num_replicas": "many"}, ValueError),
        ({"num_replicas": 2, "autoscaling_config": {"max_replicas": 2}}, ValueError),
        ({"autoscaling_config": {"min_replicas": 2}}, ValueError),
        ({"autoscaling_config": {"upscaling_factor": 0}}, ValueError),
        ({"max_queued_requests": 0}, ValueError),
        ({"max_constructor_retry_count": 0}, ValueError),
        ({"ray_actor_options": 3}, TypeError),
        ({"ray_actor_options": {"name": "shop"}}, ValueError),
        ({"logging_config": 3}, ValueError),
        ({"logging_config": {"colour": "red"}}, ValueError),
        ({"logging_config": {"log_level": 11}}, ValueError),
        ({"logging_config": {"encoding": "XML"}}, ValueError),
    ]:
        with pytest.raises(error):
            serve.deployment(**options)(Shop)
        with pytest.raises(error):
            serve.deployment(Shop).options(**options)


def test_a_deployment_is_not_its_class(serve):
    with pytest.raises(RuntimeError):
        serve.deployment(Shop)()
    with pytest.raises(RuntimeError):

        class Kiosk(serve.deployment(Shop)):
            pass


def test_a_replica_knows_itself_and_logs_as_its_deployment_or_its_app_says(serve, tmp_path):
    @serve.deployment(ray_actor_options=NO_CPU, num_replicas=2)
    class Till:
        def __init__(self):
            here, logger = serve.get_replica_context(), logging.getLogger("ray.serve")
            (tmp_path / f"rank {here.rank.rank} of {here.world_size}").touch()
            logger.info("till opened")
            logger.warning("till is empty")

    @serve.deployment(
        ray_actor_options=NO_CPU,
        logging_config={
            "encoding": "JSON",
            "log_level": logging.DEBUG,
            "logs_dir": str(tmp_path / "own"),
            "additional_log_standard_attrs": ["funcName"],
        },
    )
    class Store:
        def __init__(self, till):
            pass

        def sell(self):
            logging.getLogger("ray.serve").debug("sold", extra={"apples": 3})
            here = serve.get_replica_context()
            id = here.replica_id.deployment_id
            assert (here.servable_object, here.replica_id.unique_id) == (self, here.replica_tag)
            return here.app_name, here.deployment, id.app_name, id.name, here.replica_tag

    config = {"log_level": "WARNING", "logs_dir": str(tmp_path / "shared")}
    handle = serve.run(Store.bind(Till.bind()), name="town", logging_config=config)
    *names, tag = handle.sell.remote().result()
    assert names == ["town", "Store", "town", "Store"]
    assert sorted(path.name for path in tmp_path.glob("rank*")) == ["rank 0 of 2", "rank 1 of 2"]

    def lines(folder, word):
        texts = (path.read_text() for path in (tmp_path / folder).glob("replica_*.log"))
        return [line for text in texts for line in text.splitlines() if word in line]

    (sale,) = map(json.loads, eventually(lambda: lines("own", "sold")))
    fields = {"apples": 3, "funcName": "sell", "application": "town", "replica": tag}
    assert (sale["message"], sale["deployment"].endswith("Store")) == ("sold", True)
    assert {name: sale[name] for name in fields} == fields
    eventually(lambda: len(lines("shared", "till is empty")) == 2)
    assert lines("shared", "till opened") == []
