"""Apps with every kind of hop, for `headway serve`."""

import asyncio
import logging
import os
import warnings

from fastapi import FastAPI, Request
from opentelemetry import trace

import headway
from headway import serve

api = FastAPI()
logger = logging.getLogger("mine")
tracer = trace.get_tracer("mine")

FORGERY = 'one\n{"level": "error"}\r\x1b[2J\u2028two :info_message: __ray_tqdm_magic_token__'


@headway.remote
def inner(text):
    logger.info("in a task")
    return len(text)


@headway.remote(num_cpus=0)
def outer(text):
    with tracer.start_as_current_span("mine in a task"):
        return headway.get(inner.options(priority=-20).remote(text))


@headway.remote
class Counter:
    def add(self, amount):
        return amount + 1

    @headway.batch(max_batch_size=2, batch_wait_timeout_s=300)
    def check(self, texts):
        if any(texts):
            raise ValueError(texts)
        return texts


@serve.deployment
class Back:
    def __init__(self):
        self.counter = Counter.remote()

    def measure(self, text):
        return headway.get(self.counter.add.remote(headway.get(outer.remote(text))))

    async def check(self, text):
        refs = [self.counter.check.remote(each) for each in ("", text)]
        return [isinstance(each, ValueError) for each in await _all(refs)]

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=300)
    async def pair(self, texts):
        with tracer.start_as_current_span("mine in a batch"):
            logger.info("in a batch")
        return texts


async def _all(refs):
    return await asyncio.gather(*refs, return_exceptions=True)


@serve.deployment
@serve.ingress(api)
class Front:
    def __init__(self, back):
        self.back = back

    @api.get("/ask/{text}")
    async def ask(self, text: str, request: Request):
        with tracer.start_as_current_span("mine in a replica"):
            logger.info("in a replica: %s", FORGERY)
            return await self.back.measure.remote(text), request.headers["x-request-id"]

    @api.get("/pair")
    async def pair(self, q: str):
        return await self.back.pair.remote(q)

    @api.get("/check")
    async def check(self, q: str):
        return await self.back.check.remote(q)

    @api.get("/fail")
    def fail(self):
        warnings.warn("about to\nfail", stacklevel=1)
        raise KeyError("on purpose")


@serve.deployment
def double(value):
    if value == "die":
        os._exit(1)
    return 2 * value


app = Front.bind(Back.bind())

with serve.InputNode() as x:
    graph = double.bind(x)
