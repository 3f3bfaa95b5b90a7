"""What a streamed token passes through, between the engine and the server's socket."""

import asyncio
import inspect
import json
import sys
from collections import Counter

import pytest

from headway import serve
from headway.deployments.routing.table_cache import current_table_cache
from headway.engine.async_engine import AsyncEngine
from headway.hosting.catalogue import Catalogue
from headway.hosting.model import Model
from headway.protocols.dialects import dialect_at
from headway.protocols.routes import ROUTES
from headway.server.replies import EventStream
from tests.runtime.conftest import embedded_only

STREAMS, TOKENS = 4, 60
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "chat": {"messages": HELLO, "max_tokens": TOKENS},
    "completions": {"prompt": "Hello", "max_tokens": TOKENS},
    "responses": {"input": "Hello", "max_output_tokens": TOKENS},
    "messages": {"messages": HELLO, "max_tokens": TOKENS},
}
FIELDS = {"stream": True, "ignore_eos": True, "seed": 0}
PER_STREAM = 6
"""A bound on what starting and ending a stream adds to any count."""


class Profile(Counter):
    """Counts how often this thread resumes each async generator, and pickles or encodes JSON."""

    def __call__(self, frame, event, function):
        if event == "call" and frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR:
            self["generator", frame.f_code.co_qualname] += 1
        elif event == "c_call" and function.__name__ in ("dump", "dumps", "loads", "to_json"):
            self["call", function.__name__] += 1

    def generators(self):
        often = [key for key, count in self.items() if count > STREAMS * PER_STREAM]
        return [name for kind, name in often if kind == "generator"]


class ProfiledModel(Model):
    async def start_profile(self):
        profile = self.profile = Profile()
        events = asyncio.get_running_loop()
        post = vars(self).setdefault("post", AsyncEngine._post)

        def post_and_wait(engine, deltas):
            profile["call", "step"] += 1
            post(engine, deltas)
            # A tiny model would outrun the event loop, which would then merge its steps.
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.002), events).result()

        AsyncEngine._post = post_and_wait
        sys.setprofile(profile)

    async def stop_profile(self):
        sys.setprofile(None)
        return dict(self.profile)


async def write_streams(method, server):
    """Returns how many writes the server made."""
    model, writes = Catalogue(current_table_cache()).model(None), []
    fields, dialect = BODIES[method] | FIELDS, dialect_at(ROUTES[method].path)

    async def send(message):
        writes.append(message)

    streams = [model.stream(method, fields, json.dumps(fields).encode()) for _ in range(STREAMS)]
    sys.setprofile(server)
    try:
        await asyncio.gather(*(EventStream(each, dialect)({}, None, send) for each in streams))
    finally:
        sys.setprofile(None)
    return len(writes)


@embedded_only
@pytest.mark.usefixtures("runtime")
def test_a_token_passes_one_generator_and_a_step_is_pickled_once(tiny_model):
    app = serve.model(tiny_model)
    app._deployment.func_or_class = ProfiledModel
    handle = serve.run(app)
    for method in BODIES:
        handle.start_profile.remote().result()
        writes = asyncio.run(write_streams(method, server := Profile()))
        replica = Profile(handle.stop_profile.remote().result())

        assert (replica.generators(), server.generators()) == (["ModelHost.stream"], [])
        most = replica["call", "step"] + STREAMS * PER_STREAM
        assert writes > most, "the streams must share steps, or the bounds below say nothing"
        assert replica["call", "dump"] + replica["call", "dumps"] <= most
        assert server["call", "loads"] <= most
        assert server["call", "to_json"] == 0
