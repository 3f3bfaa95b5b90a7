"""A split model on nodes that come and go."""

import pytest

import headway
from headway import exceptions, serve
from headway.llm import LLM, SamplingParams
from headway.testing import Cluster
from tests.runtime.conftest import eventually

ASK = {"max_tokens": 400, "ignore_eos": True, "seed": 1}
ONE_STAGE = 300 * 10**6
QUICK = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_failure_threshold": 5,
}


def nodes_of_stages():
    stages = [each for each in serve.status()["deployments"] if "layers" in each]
    return [r["node"] for each in stages for r in each["replicas"] if r["state"] == "ready"]


def test_stages_go_where_there_is_memory_and_wait_for_a_node_when_theirs_dies(tiny_model):
    expected = LLM(tiny_model).generate("Hello", SamplingParams(**ASK))[0].outputs[0].text
    with Cluster(True, {"memory": 10**8, "_system_config": QUICK}) as cluster:
        nodes = [cluster.add_node(wait=False, memory=ONE_STAGE) for _ in range(2)]
        cluster.wait_for_nodes(300)
        headway.init(cluster.address)
        with pytest.raises(
            exceptions.OutOfMemoryError, match=r"by node is 0.28 GiB, 0.28 GiB, 0.09"
        ):
            serve.run(serve.model(tiny_model, stages=3))
        llm = serve.run(serve.model(tiny_model, stages=2, stage_timeout=600)).completions
        assert sorted(nodes_of_stages()) == sorted(node.node_id for node in nodes)

        stream = llm.options(stream=True).remote(prompt="Hello", **ASK)
        chunks = [next(stream)]
        cluster.remove_node(nodes[0], allow_graceful=False)
        waiting = llm.remote(prompt="Hello", **ASK)
        eventually(lambda: nodes_of_stages() == [nodes[1].node_id])
        spare = cluster.add_node(memory=ONE_STAGE)
        assert "".join(chunk["choices"][0]["text"] for chunk in [*chunks, *stream]) == expected
        assert waiting.result()["choices"][0]["text"] == expected
        assert spare.node_id in eventually(lambda: nodes_of_stages()[1:] and nodes_of_stages())
