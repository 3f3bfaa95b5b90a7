"""`headway serve`."""

import logging
from collections import Counter
from collections.abc import Container
from contextlib import AbstractContextManager, closing
from enum import StrEnum
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

from headway.cli.targets import Target, is_argument, parse_targets
from headway.exceptions import InvalidRequest
from headway.protocols.routes import LANGUAGE
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.validation.values import renamed_fields

if TYPE_CHECKING:
    from headway.cli.config import ServeConfig
    from headway.deployments.specs import RoutingTable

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


class ServeCommand(TyperCommand):
    """Refuses a repeated flag whose values may all have been meant to apply. Else the last wins."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        targets = values.get("targets")
        words = targets if isinstance(targets, list | tuple) else []
        has_several = sum(not is_argument(word) for word in words) > 1
        for flag, times in Counter(given).items():
            if times == 1 or flag.multiple or flag.name in ("port", "trust_remote_code"):
                continue
            problem = f"{flag.opts[0]} is given {times} times, but takes one value"
            if flag.name in ("api_key", "keys_file"):
                raise InvalidRequest(f"{problem}; list several keys in one --keys file")
            if flag.name in ("host", "address", "otlp_traces_endpoint"):
                raise InvalidRequest(problem)
            if has_several:
                advice = "for one model's own settings, serve an app made with serve.model"
                raise InvalidRequest(f"{problem} for all targets; {advice}")
        return super().parse_args(ctx, args)


def serve(
    context: Context,
    targets: Annotated[
        list[str] | None,
        Argument(
            help="Hugging Face names, folders, GGUF files, module:app, module:builder "
            "KEY=VALUE, or a Ray Serve config.yaml.",
            metavar="TARGET...",
        ),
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
    allowed_hosts: Annotated[
        list[str] | None,
        Option(help="Also answer to these host names, such as a proxy's.", metavar="NAME,..."),
    ] = None,
    address: Annotated[
        str | None,
        Option(help="Run the replicas on this Ray cluster.", show_default="this machine"),
    ] = None,
    data_dir: Annotated[
        Path | None,
        Option(help="Where jobs and stored responses are kept.", show_default="one for each port"),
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
        list[str] | None,
        Option(
            help="Also serve this OpenAI-compatible engine's models. Repeatable.", metavar="URL"
        ),
    ] = None,
    upstream_api_key: Annotated[
        list[str] | None,
        Option(help='A key for each --upstream, in their order, with "" for none.', metavar="KEY"),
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
    kv_cache_dtype: Annotated[
        str, Option(help="auto, or int8, in which the KV cache holds twice the tokens.")
    ] = "auto",
    max_slowdown: Annotated[
        float, Option(help="How much less urgent work may lengthen a decode step.")
    ] = SchedulerPolicy.max_slowdown,
    starvation_seconds: Annotated[
        float, Option(help="How long a priority may go unserved before it gets a share.")
    ] = SchedulerPolicy.starvation_seconds,
    starvation_share: Annotated[
        float, Option(help="The part of the time that such priorities get.")
    ] = SchedulerPolicy.starvation_share,
    quantize: Annotated[
        str | None,
        Option(help="int8 rounds the weights to 8 bits as they load.", show_default="no"),
    ] = None,
    speculation: Annotated[
        str, Option(help="Verify guesses at several tokens a step: auto (on a CPU), on or off.")
    ] = "auto",
    draft_model: Annotated[
        str | None,
        Option(help="A small model with the same tokenizer, to guess tokens.", show_default="none"),
    ] = None,
    device: Annotated[
        str, Option(help="auto, cpu, cpu:CORES, cuda or cuda:N, or with commas one for each stage.")
    ] = "auto",
    threads: Annotated[
        int | None,
        Option(help="How many threads run a model on a CPU.", show_default="as proves fastest"),
    ] = None,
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
    from headway.server.keys import ApiKeys, check_key
    from headway.server.sites import AllowedSites
    from headway.server.transport.listener import Listener
    from headway.telemetry import logs, tracing

    named, config_path = parse_targets(targets or [])
    config, timeout = None, None
    basics: dict[str, Any] = {
        "host": host,
        "port": port,
        "log_format": log_format,
        "log_level": log_level,
    }
    if config_path:
        from headway.cli.config import ServeConfig

        config = ServeConfig(config_path)
        basics |= {k: v for k, v in _flags_in(config).items() if not _is_typed(context, k)}
        timeout = config.http_options.request_timeout_s
    level = logging.getLevelNamesMapping()[basics["log_level"].upper()]
    logs.configure(basics["log_format"].lower(), level)
    if otlp_traces_endpoint is not None:
        with _as_flags("otlp_traces_endpoint"):
            tracing.start(tracing.parse_collector(otlp_traces_endpoint))
    check_key("--api-key", api_key)
    upstreams = _with_keys(upstream or [], upstream_api_key or [])
    keys = ApiKeys(api_key, keys_file) if api_key or keys_file else None
    if keys and keys_file:
        keys.reload_on_hangup()
    with _as_flags("allowed_origins", "allowed_hosts"):
        sites = AllowedSites.parse(allowed_origins, allowed_hosts)
    starvation = {"starvation_seconds": starvation_seconds, "starvation_share": starvation_share}
    settings = {
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "kv_cache_memory": kv_cache_memory,
        "kv_cache_dtype": kv_cache_dtype,
        "max_slowdown": max_slowdown,
        **starvation,
        "quantize": quantize,
        "speculation": speculation,
        "draft_model": draft_model,
        "device": device,
        "threads": threads,
        "trust_remote_code": trust_remote_code,
        "served_model_name": served_model_name,
        "replicas": replicas,
        "stages": stages,
        "stage_timeout": stage_timeout,
    }
    with closing(Listener(basics["host"], basics["port"])) as listener:
        from headway.server.foreground import serve_until_stopped

        if keys is None:
            listener.warn_if_exposed("give it --api-key or --keys")

        def on_ready(table: "RoutingTable") -> None:
            print(_ready_message(table, listener.url, keys is not None), flush=True)

        with _as_flags(*settings, "address", "upstream"):
            taken = config.app_names if config else []
            apps = _bind(named, settings, taken)
            for url, key in upstreams:
                from headway.hosting.upstream.deployment import bind_upstream

                name = _free_name([*taken, *apps], "upstream")
                apps[name] = bind_upstream(url, key, name=name, **starvation)
            headway.init(address, ignore_reinit_error=True, **starvation)  # type: ignore[arg-type]
            apps = config.prepare_apps(apps) if config else apps
            serve_until_stopped(apps, listener, keys, data_dir, on_ready, sites, timeout)
    tracing.finish()
    print("Stopped.")


def _as_flags(*names: str) -> AbstractContextManager[None]:
    """Makes an error about one of these arguments name its flag."""
    return renamed_fields({name: "--" + name.replace("_", "-") for name in names})


def _flags_in(config: "ServeConfig") -> dict[str, Any]:
    """What a config file says in place of flags."""
    flags: dict[str, Any] = {"host": config.http_options.host, "port": config.http_options.port}
    if log := config.logging_config:
        flags |= {"log_format": log.encoding, "log_level": log.log_level}
    return flags


def _is_typed(context: Context, flag: str) -> bool:
    source = context.get_parameter_source(flag)
    return source is not None and source.name == "COMMANDLINE"


def _bind(targets: list[Target], settings: dict[str, Any], taken: list[str]) -> dict[str, Any]:
    """The first app is "default", and the others are named after their modules."""
    from headway.deployments.graph.importing import import_app, names_app
    from headway.hosting.model import model

    if settings["served_model_name"] and sum(not names_app(each.name) for each in targets) != 1:
        raise InvalidRequest("--served-model-name needs exactly one model among the targets")
    apps: dict[str, Any] = {}
    for target, arguments in targets:
        if names_app(target):
            module, _, variable = target.rpartition(":")
            module = Path(module).name.removesuffix(".py")
            name = _free_name([*taken, *apps], "default", module, variable, target)
            apps[name] = import_app(target, arguments)
        else:
            name = _free_name([*taken, *apps], settings["served_model_name"] or target or "model")
            apps[name] = model(target, **settings)
    return apps


def _free_name(taken: Container[str], *names: str) -> str:
    """The first of `names` that is free, or else the last of them with a number added."""
    numbered = (f"{names[-1]}-{number}" for number in count(2))
    return next(name for name in chain(names, numbered) if name not in taken)


def _with_keys(urls: list[str], keys: list[str]) -> list[tuple[str, str | None]]:
    """Pairs upstreams with keys by position. A guess could send one engine's key to another."""
    from headway.server.keys import check_key

    if keys and not urls:
        raise InvalidRequest("--upstream-api-key needs --upstream")
    if keys and len(keys) != len(urls):
        raise InvalidRequest(
            'give --upstream-api-key once for each --upstream, in the same order, with "" for an '
            f"engine that needs none; got {len(keys)} for {len(urls)}"
        )
    for key in keys:
        if key or not any(keys):  # with no key at all, "" comes from a variable that is not set
            check_key("--upstream-api-key", key)
    pairs = zip(urls, keys or [""] * len(urls), strict=True)
    return [(url, key or None) for url, key in dict.fromkeys(pairs)]


def _ready_message(table: "RoutingTable", url: str, needs_key: bool) -> str:
    from headway.hosting.catalogue import served_cards

    cards = [card for _, card in served_cards(table).values()]
    lines = [f"Serving {card['id']} ({card['description']}) at {url}" for card in cards]
    for name, entrypoint in table.entrypoints.items():
        if entrypoint.route_prefix and entrypoint.style:
            lines.append(f"Serving the app {name} at {url}{entrypoint.route_prefix.rstrip('/')}")
    can_chat = any(card["kind"] in (LANGUAGE, None) for card in cards)
    command = "headway chat" if can_chat else "headway status"
    if url != DEFAULT_URL:
        command += f" --url {url}"
    if needs_key:
        command += " --api-key KEY"
    hints = f"Watch it at {url}/dashboard", f"Try it in another terminal: {command}"
    return "\n".join([*(lines or [f"Serving at {url}"]), *hints])
