import gc
import os
import threading
import weakref
from contextlib import suppress

import numpy as np
import psutil
import pytest

import headway
from headway import exceptions, serve
from headway.cli.drawing import as_mermaid, as_text, of_app
from headway.deployments.routing.table_cache import current_table_cache
from tests.runtime.conftest import Gate, embedded_only, eventually


@serve.deployment
class Node:
    def __init__(self, index, starting=None, computing=None):
        self.index, self.computing = index, computing
        if starting:
            starting.wait()

    def compute(self, value):
        if self.computing:
            self.computing.wait()
        return value + self.index


@serve.deployment
def combine(values, scale=1):
    return scale * sum(values)


def fan_out(degree, *gates):
    nodes = [Node.bind(index, *gates) for index in range(degree)]
    with serve.InputNode() as x:
        return combine.bind([node.compute.bind(x) for node in nodes])


def test_ten_nodes_start_at_once_and_compute_at_once(runtime, tmp_path):
    starting, computing = Gate(tmp_path / "starting"), Gate(tmp_path / "computing")
    for each in (starting, computing):  # each opens only when all ten are at it
        headway.remote(lambda gate: gate.waiters(10) and gate.open()).options(num_cpus=0).remote(
            each
        )
    handle = serve.run(fan_out(10, starting, computing))
    assert handle.remote(0).result() == 45
    assert [each.result() for each in [handle.remote(n) for n in range(40)]] == list(
        range(45, 445, 10)
    )


def test_large_values_go_through_shared_memory(runtime):
    total = serve.run(fan_out(4)).remote(np.zeros(10**6)).result()
    assert (total.sum(), total.flags.writeable) == (6e6, False)


def test_constants_parts_of_the_input_and_shared_nodes(runtime):
    with serve.InputNode() as x:
        shared = Node.bind(1).compute.bind(x[0])
        inner = combine.bind((shared, shared, 5), scale=x.factor["by"])
        graph = combine.bind([inner, shared, x[1]])
    handle = serve.run(graph)
    assert handle.remote(10, 1000, factor={"by": 2}).result() == 2 * (11 + 11 + 5) + 11 + 1000
    assert [each["name"] for each in serve.status()["deployments"]] == ["combine", "Node"]


def test_urgency_and_errors_cross_a_graph_which_can_be_a_deployments_argument(runtime):
    @serve.deployment
    def probe(value):
        return headway.current_urgency().priority / value

    @serve.deployment
    class Outer:
        def __init__(self, graph):
            self.graph = graph

        async def __call__(self, value):
            return await self.graph.remote(value)

    handle = serve.run(Outer.bind(combine.bind([probe.bind(serve.InputNode())])))
    assert handle.options(priority=8).remote(2).result() == 4
    with pytest.raises(ZeroDivisionError):
        handle.remote(0).result()


def test_a_faulty_graph_is_refused_when_it_is_built():
    x, node = serve.InputNode(), Node.bind(0)
    with pytest.raises(AttributeError, match="Node has no method compote"):
        node.compote.bind(x)
    with pytest.raises(TypeError, match=r"Node.compute.bind\(\): .*'value'"):
        node.compute.bind(valeu=x)
    with pytest.raises(ValueError, match="bind it to a method"):
        serve.run(Node.bind(x))
    with pytest.raises(TypeError, match="list, tuple or dict"):
        serve.run(combine.bind({x}))
    inputs = []
    inputs.append(node.compute.bind(last := combine.bind(inputs)))
    with pytest.raises(ValueError, match=r"cycle: combine needs Node\.compute needs combine"):
        serve.run(last)
    assert not headway.is_initialized()


def test_an_app_is_drawn_as_text_and_as_mermaid():
    helper = Node.options(name='say "hi"', num_replicas=2).bind(os.sep)
    graph = combine.bind([Node.bind(helper).compute.bind(serve.InputNode())])
    assert as_text(of_app(graph)).splitlines() == [
        "combine",
        "└─ Node.compute",
        "   ├─ input",
        '   └─ say "hi" (2 replicas)',
    ]
    assert as_mermaid(of_app(graph)).split("\n    ") == [
        "flowchart LR",
        'n0["input"]',
        'n1["Node.compute"]',
        'n2["say #34;hi#34; (2 replicas)"]',
        'n3["combine"]',
        "n0 --> n1",
        "n1 -.-> n2",
        "n1 --> n3",
    ]


@serve.deployment(max_ongoing_requests=1000)
class Letter:
    def __init__(self, letter):
        self.letter = letter

    def add(self, text, gate=None):
        return (gate and gate.wait()) or text + self.letter


def chain(letters, gate=None):
    last = serve.InputNode()
    for letter in letters:
        last, gate = Letter.bind(letter).add.bind(last, gate), None
    return last


def finishes_with(response, text):
    """On the old graph, it is stuck at the gate."""
    try:
        return response.result(timeout_s=0.2) == text
    except TimeoutError:
        response.cancel()


@pytest.mark.parametrize("letters", ["abc", "ax", None])
def test_a_call_in_flight_ends_on_the_graph_that_it_began_on(runtime, gate, letters):
    handle = serve.run(chain("ab", gate))
    running = handle.remote("")
    (first,) = gate.waiters()
    change = (lambda: serve.run(chain(letters))) if letters else (lambda: serve.delete("default"))
    (thread := threading.Thread(target=change)).start()
    with suppress(exceptions.DeploymentUnavailableError):  # which is how a deletion shows
        eventually(lambda: finishes_with(handle.remote(""), letters))
    gate.open()
    thread.join()
    assert running.result() == "ab"
    if letters:
        assert handle.remote("").result() == letters
        assert psutil.pid_exists(first)


def test_a_constant_is_fresh_for_every_call(runtime):
    bump = serve.deployment(lambda total, step: total.__iadd__(step).tolist(), name="bump")
    handle = serve.run(bump.bind(np.zeros(1), serve.InputNode()))
    assert [handle.remote(1).result() for _ in range(3)] == [[1]] * 3


@embedded_only
def test_a_caller_forgets_the_versions_that_a_graph_has_had(runtime):
    routers = []
    for index in range(3):
        with serve.InputNode() as x:
            handle = serve.run(Node.bind(index).compute.bind(x))
        assert handle.remote(0).result() == index
        routers.append(weakref.ref(current_table_cache().router(handle._steps[0].key)))
    gc.collect()
    assert [router() is None for router in routers] == [True, True, False]
