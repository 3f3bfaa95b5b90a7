"""`headway serve`."""

import logging
import re
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from headway.exceptions import InvalidRequest, spelled
from headway.protocols.routes import LANGUAGE
from headway.scheduling.limits import Policy

if TYPE_CHECKING:
    from headway.deployments.specs import Table

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def serve(
    targets: Annotated[
        list[str] | None,
        Argument(help="Hugging Face names, folders, GGUF files, module:app.", metavar="TARGET..."),
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = DEFAULT_HOST,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    api_key: Annotated[
        str | None, Option(help="Require a key, and accept this one as an admin's.")
    ] = None,
    keys_file: Annotated[
        Path | None,
        Option(
            "--keys", help="A TOML file of keys and tenants. SIGHUP reloads it.", metavar="FILE"
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        Option(help="Let web pages from these origins call the server.", metavar="ORIGIN,..."),
    ] = None,
    address: Annotated[
        str | None,
        Option(help="Run the replicas on this Ray cluster.", show_default="this machine"),
    ] = None,
    data_dir: Annotated[
        Path | None,
        Option(help="Where batch jobs and their files are kept.", show_default="one for each port"),
    ] = None,
    log_format: Annotated[
        LogFormat, Option(help="Either way, an event is one line.")
    ] = LogFormat.text,
    log_level: Annotated[
        LogLevel, Option(case_sensitive=False, help="debug adds a line for each request.")
    ] = LogLevel.info,
    otlp_traces_endpoint: Annotated[
        str | None, Option(help="Send traces to this OTLP/HTTP collector.", metavar="URL")
    ] = None,
    upstream: Annotated[
        str | None,
        Option(help="Also serve the models of this OpenAI-compatible engine.", metavar="URL"),
    ] = None,
    upstream_api_key: Annotated[
        str | None, Option(help="The upstream's key. Callers' keys are never passed on.")
    ] = None,
    served_model_name: Annotated[
        str | None, Option(help="The model's name in requests.", show_default="as typed")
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
    quantize: Annotated[
        str | None,
        Option(help="int8 rounds the weights to 8 bits as they load.", show_default="no"),
    ] = None,
    device: Annotated[
        str, Option(help="auto, cpu, cpu:CORES, cuda or cuda:N, or with commas one for each stage.")
    ] = "auto",
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with a model.")
    ] = False,
    replicas: Annotated[int, Option(min=1, help="How many copies of each model to run.")] = 1,
    stages: Annotated[
        int, Option(min=1, help="Split each language model's layers over this many processes.")
    ] = 1,
    stage_timeout: Annotated[
        float, Option(help="How many seconds requests wait for a lost stage.")
    ] = 30,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs, and your own apps, on one port."""
    import headway
    from headway import logs, tracing
    from headway.server.keys import Keys, check_key
    from headway.server.listener import Listener

    logs.configure(log_format.value, logging.getLevelNamesMapping()[log_level.upper()])
    if otlp_traces_endpoint is not None:
        with spelled({"otlp_traces_endpoint": "--otlp-traces-endpoint"}):
            tracing.start(tracing.parse_collector(otlp_traces_endpoint))
    check_key("--api-key", api_key)
    check_key("--upstream-api-key", upstream_api_key)
    if upstream_api_key and upstream is None:
        raise InvalidRequest("--upstream-api-key needs --upstream")
    keys = Keys(api_key, keys_file) if api_key or keys_file else None
    if keys and keys_file:
        keys.reload_on_hangup()
    origins = _origins(allowed_origins or [])
    settings = {
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "kv_cache_memory": kv_cache_memory,
        "max_slowdown": max_slowdown,
        "starvation_seconds": starvation_seconds,
        "starvation_share": starvation_share,
        "quantize": quantize,
        "device": device,
        "trust_remote_code": trust_remote_code,
        "served_model_name": served_model_name,
        "replicas": replicas,
        "stages": stages,
        "stage_timeout": stage_timeout,
    }
    with closing(Listener(host, port)) as listener:
        from headway.server.foreground import serve_until_stopped

        if keys is None:
            listener.warn_if_exposed("give it --api-key or --keys")

        def on_ready(table: "Table") -> None:
            print(_ready_message(table, listener.url, keys is not None), flush=True)

        flags = [*settings, "address", "upstream"]
        with spelled({name: "--" + name.replace("_", "-") for name in flags}):
            apps = _bind(targets or [], settings)
            starvation = {
                "starvation_seconds": starvation_seconds,
                "starvation_share": starvation_share,
            }
            if upstream is not None:
                from headway.hosting.upstream.deployment import bind_upstream

                name = "upstream engine" if "upstream" in apps else "upstream"
                apps[name] = bind_upstream(upstream, upstream_api_key, **starvation)
            headway.init(address, ignore_reinit_error=True, **starvation)  # type: ignore[arg-type]
            serve_until_stopped(apps, listener, keys, data_dir, on_ready, origins)
    tracing.finish()
    print("Stopped.")


def _bind(targets: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    """The first app is "default", and the others are named after their modules."""
    from headway.deployments.importing import import_app, names_app
    from headway.hosting.model import model

    if settings["served_model_name"] and sum(not names_app(each) for each in targets) != 1:
        raise InvalidRequest("--served-model-name needs exactly one model among the targets")
    apps: dict[str, Any] = {}
    for target in dict.fromkeys(targets):
        if names_app(target):
            module, _, variable = target.rpartition(":")
            module = Path(module).name.removesuffix(".py")
            name = next(n for n in ("default", module, variable, target) if n not in apps)
            apps[name] = import_app(target)
        else:
            apps[settings["served_model_name"] or target or "model"] = model(target, **settings)
    return apps


def _origins(given: list[str]) -> list[str]:
    """From words with commas between them, or vLLM's JSON list, to a browser's spelling."""
    listed = ",".join(re.sub(r"^\[(.*)\]$", r"\1", each.strip()) for each in given)
    words = re.findall(r'[^\s,"]+', listed)
    origins = [word.lower().removesuffix("/") for word in words]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@]+", origin):
            raise InvalidRequest(
                "--allowed-origins takes * or origins without a path, such as "
                f"http://localhost:3000; got {origin!r:.60}"
            )
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each) for each in origins]


def _ready_message(table: "Table", url: str, needs_key: bool) -> str:
    from headway.hosting.catalogue import model_cards

    served = [each.card for key, each in table.targets.items() if each.card and not key.identity]
    cards = [card for each in served for card in model_cards(each)]
    lines = [f"Serving {card['id']} ({card['description']}) at {url}" for card in cards]
    for name, entrance in table.entrances.items():
        if entrance.route_prefix and entrance.style:
            lines.append(f"Serving the app {name} at {url}{entrance.route_prefix.rstrip('/')}")
    can_chat = any(card["kind"] in (LANGUAGE, None) for card in cards)
    command = "headway chat" if can_chat else "headway status"
    if url != DEFAULT_URL:
        command += f" --url {url}"
    if needs_key:
        command += " --api-key KEY"
    hints = f"Watch it at {url}/dashboard", f"Try it in another terminal: {command}"
    return "\n".join([*(lines or [f"Serving at {url}"]), *hints])
