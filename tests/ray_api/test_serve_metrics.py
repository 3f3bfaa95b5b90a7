import pickle

import pytest


def test_metrics_check_their_tags_and_know_their_replica(serve, load):
    metrics = load("serve.metrics")
    shared = load("util.metrics").Counter("shared", "Made by the program.", ("kind",))

    @serve.deployment
    class Measured:
        def __call__(self):
            counter = metrics.Counter("orders", "Orders taken.", ("model", "route"))
            counter.set_default_tags({"model": "small"})
            counter.inc()
            shared.inc(2, {"kind": "a"})
            metrics.Gauge("depth").set(3)
            metrics.Histogram("sizes", boundaries=[1, 10]).observe(4)
            return counter.info, serve.get_replica_context().replica_tag

    info, replica = serve.run(Measured.bind()).remote().result()
    assert info == {
        "name": "orders",
        "description": "Orders taken.",
        "tag_keys": ("deployment", "replica", "application", "model", "route"),
        "default_tags": {
            "model": "small",
            "deployment": "Measured",
            "replica": replica,
            "application": "default",
        },
    }
    assert shared.set_default_tags({"kind": "b"}) is shared
    assert pickle.loads(pickle.dumps(shared)).info["tag_keys"] == ("kind",)
    tagged = metrics.Gauge("tagged", tag_keys=("a",))
    for error, misuse in [
        (ValueError, lambda: metrics.Counter("")),
        (TypeError, lambda: metrics.Counter("a", tag_keys=["a"])),
        (TypeError, lambda: metrics.Counter("a", tag_keys=(1,))),
        (ValueError, lambda: metrics.Histogram("a")),
        (ValueError, lambda: metrics.Histogram("a", boundaries=[0, 1])),
        (ValueError, lambda: shared.inc(0)),
        (TypeError, lambda: shared.inc("1")),
        (ValueError, lambda: tagged.set(1)),
        (TypeError, lambda: tagged.set(1, {"a": 1})),
        (ValueError, lambda: tagged.set_default_tags({"b": "1"})),
    ]:
        with pytest.raises(error):
            misuse()
    with pytest.warns(UserWarning, match="Invalid metric name"):
        metrics.Counter("has-a-dash")
