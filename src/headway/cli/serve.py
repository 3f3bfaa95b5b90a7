"""`headway serve`."""

import gc
import re
from contextlib import closing
from dataclasses import fields
from typing import Annotated

from typer import Argument, Option

from headway.exceptions import InvalidRequest
from headway.scheduling.limits import Policy

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
MAX_QUEUED = 1024


def serve(
    model: Annotated[str, Argument(help="A Hugging Face name, or a folder.", metavar="MODEL")],
    host: Annotated[
        str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = DEFAULT_HOST,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None, Option(help="Require this key on every route but /health.")
    ] = None,
    served_model_name: Annotated[
        str | None, Option(help="The model's name in requests.", show_default="MODEL")
    ] = None,
    max_model_len: Annotated[
        int | None,
        Option(help="The most tokens in a prompt and its reply.", show_default="the model's limit"),
    ] = None,
    max_num_seqs: Annotated[int, Option(help="How many sequences run at once.")] = 64,
    kv_cache_memory: Annotated[
        str | None,
        Option(help="The KV cache's size, such as 2GiB.", show_default="follows free memory"),
    ] = None,
    max_slowdown: Annotated[
        float, Option(help="How much less urgent work may lengthen a decode step.")
    ] = Policy.max_slowdown,
    starvation_seconds: Annotated[
        float, Option(help="How long a priority may go unserved before it gets a share.")
    ] = Policy.starvation_seconds,
    starvation_share: Annotated[
        float, Option(help="The part of the time that such priorities get.")
    ] = Policy.starvation_share,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from headway.server.listener import Listener

    _check_key(api_key)
    with closing(Listener(host, port)) as listener:
        from headway.llm.async_engine import AsyncEngine
        from headway.llm.options import EngineOptions
        from headway.protocols.openai.models import ServedModel
        from headway.protocols.parsing import spelled
        from headway.server.app import create_app
        from headway.server.runner import run

        flags = {field.name: "--" + field.name.replace("_", "-") for field in fields(EngineOptions)}
        with spelled(flags):
            options = EngineOptions(
                max_model_len=max_model_len,
                max_num_seqs=max_num_seqs,
                kv_cache_memory=kv_cache_memory,
                max_slowdown=max_slowdown,
                starvation_seconds=starvation_seconds,
                starvation_share=starvation_share,
                device=device,
            )
            engine = AsyncEngine(model, options, max_queued=MAX_QUEUED)
        with closing(engine):
            name = served_model_name or model
            app = create_app(ServedModel(name, engine), api_key=api_key)
            ready = _ready_message(name, engine.description, listener.url, api_key is not None)
            gc.freeze()  # or a full collection would stall every stream to walk start-up's objects
            run(app, listener, on_ready=lambda: print(ready, flush=True))
    print("Stopped.")


def _check_key(key: str | None) -> None:
    # An empty key is most often an unset shell variable, and must not open the server to all.
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest("--api-key must be one or more ASCII characters, without spaces")


def _ready_message(name: str, device: str, url: str, needs_key: bool) -> str:
    command = "headway chat"
    if url != DEFAULT_URL:
        command += f" --url {url}"
    if needs_key:
        command += " --api-key KEY"
    return f"Serving {name} ({device}) at {url}\nTry it in another terminal: {command}"
