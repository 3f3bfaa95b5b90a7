"""The fan-out app. `serve` is Headway's module or Ray's: the code is the same for both."""

import asyncio
import time
from typing import Any

Request = tuple[int, bytes]
"""A number, and a payload that every node is sent."""

Resources = dict[str, float]


def deployment(serve: Any, target: Any, resources: Resources) -> Any:
    return serve.deployment(
        max_ongoing_requests=1000,
        ray_actor_options={"num_cpus": 0, "resources": resources},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )(target)


class Node:
    def __init__(self, index: int, startup_delay: float, compute_delay: float) -> None:
        time.sleep(startup_delay)
        self.index, self.compute_delay = index, compute_delay

    async def compute(self, request: Request) -> int:
        if self.compute_delay:
            await asyncio.sleep(self.compute_delay)
        number, payload = request
        return number + len(payload) + self.index


class Driver:
    def __init__(self, *nodes: Any) -> None:
        # Ray Serve makes a new handle at each look-up of a method.
        self.methods = [node.compute for node in nodes]

    async def __call__(self, request: Request) -> int:
        replies = [method.remote(request) for method in self.methods]
        return sum([await reply for reply in replies])


def combine(replies: list[int]) -> int:
    return sum(replies)


def expected(request: Request, degree: int) -> int:
    number, payload = request
    return degree * (number + len(payload)) + degree * (degree - 1) // 2


def bind_nodes(
    serve: Any, degree: int, startup_delay: float, compute_delay: float, resources: Resources
) -> list[Any]:
    node = deployment(serve, Node, resources)
    return [
        node.options(name=f"Node{index}").bind(index, startup_delay, compute_delay)
        for index in range(degree)
    ]


def bind_driver(serve: Any, nodes: list[Any], resources: Resources) -> Any:
    return deployment(serve, Driver, resources).bind(*nodes)


def bind_graph(serve: Any, nodes: list[Any], resources: Resources) -> Any:
    with serve.InputNode() as request:
        replies = [node.compute.bind(request) for node in nodes]
        return deployment(serve, combine, resources).bind(replies)
