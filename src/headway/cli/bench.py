"""`headway bench`: measures any OpenAI-compatible server, or an app."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from headway.bench import Workload
from headway.exceptions import HeadwayError, InvalidRequest
from headway.urgency import parse_priority
from headway.validation.values import renamed_fields

if TYPE_CHECKING:
    from headway.bench.load import ClosedLoop, LoadSummary
    from headway.bench.results import ServerResults

_SERVER, _APP = "With --url", "With MODULE:APP"
_server_option = partial(Option, rich_help_panel=_SERVER)
_app_option = partial(Option, rich_help_panel=_APP)


def bench(
    context: Context,
    target: Annotated[
        str | None, Argument(help="An app to start and measure.", metavar="MODULE:APP")
    ] = None,
    url: Annotated[
        str | None, Option(help="A server to measure instead, with or without /v1.")
    ] = None,
    api_key: Annotated[str | None, _server_option(help="Sent as a bearer token.")] = None,
    model: Annotated[
        str | None, _server_option(help="The model to ask for.", show_default="the first listed")
    ] = None,
    workload: Annotated[
        list[Workload] | None,
        _server_option(help="A workload to run; repeat the option for more.", show_default="all"),
    ] = None,
    repeats: Annotated[int, _server_option(min=1, help="Runs of each workload.")] = 3,
    timeout: Annotated[int, _server_option(min=1, help="Seconds to allow each request.")] = 600,
    clients: Annotated[int, _app_option(min=1, help="How many calls are made at once.")] = 1,
    duration: Annotated[
        float | None, _app_option(help="Seconds to go on for.", show_default="5")
    ] = None,
    requests: Annotated[
        int | None, _app_option(min=1, help="Calls to make in all, instead of --duration.")
    ] = None,
    input: Annotated[str, _app_option(help="Each call's argument.", metavar="JSON")] = "0",
    method: Annotated[
        str | None, _app_option(help="The method to call.", show_default="__call__")
    ] = None,
    priority: Annotated[str, _app_option(help="interactive, normal, bulk or a number.")] = "normal",
    output: Annotated[
        Path | None, Option(dir_okay=False, help="Also write the results as JSON.")
    ] = None,
) -> None:
    """Measure an app's throughput and latency, or an OpenAI-compatible server's."""
    from rich.console import Console

    from headway.bench.load import ClosedLoop, summary_table
    from headway.bench.results import results_table

    if output is not None and not output.parent.is_dir():
        raise HeadwayError(f"cannot write {output}: there is no folder {output.parent}")
    results: ServerResults | LoadSummary
    if url is not None and target is None:
        _refuse_options(context, _APP)
        results = _bench_server(url, api_key, model, timeout, workload or list(Workload), repeats)
        Console().print(results_table(results))
    elif target is not None and url is None:
        _refuse_options(context, _SERVER)
        load = ClosedLoop(clients, requests, duration)
        results = _bench_app(target, load, input, method, priority)
        Console().print(summary_table(target, results))
    else:
        raise InvalidRequest("give exactly one of an app, such as main:app, and a server's --url")
    if output is not None:
        try:
            output.write_text(results.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise HeadwayError(f"cannot write {output}: {error.strerror}") from error


def _refuse_options(context: Context, panel: str) -> None:
    """Refuses the options of the command's other form, which would be silently ignored."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        is_given = source and source.name != "DEFAULT"
        if is_given and getattr(option, "rich_help_panel", None) == panel:
            raise InvalidRequest(f"{option.opts[0]} goes only with {panel.removeprefix('With ')}")


def _bench_server(
    url: str,
    api_key: str | None,
    model: str | None,
    timeout: int,
    workloads: list[Workload],
    repeats: int,
) -> "ServerResults":
    from rich.console import Console

    from headway.bench.client import BenchClient
    from headway.bench.workloads import run_once, start

    client = BenchClient(url, api_key=api_key, model=model, timeout=timeout)
    # One redraw a second: a livelier spinner would take time from a server on the same cores.
    with Console(stderr=True).status("warming up", refresh_per_second=1) as status:
        results = start(client)
        for name in dict.fromkeys(workloads):
            for repeat in range(1, repeats + 1):
                status.update(f"{name}, run {repeat} of {repeats}")
                run_once(client, name, results)
    return results


def _bench_app(
    target: str, load: "ClosedLoop", input: str, method: str | None, priority: str
) -> "LoadSummary":
    from headway import serve
    from headway.bench.load import measure_app
    from headway.deployments.graph.importing import import_app
    from headway.deployments.graph.nodes import CallNode

    argument, level, app = _parse_input(input), _parse_priority(priority), import_app(target)
    if method and isinstance(app, CallNode):
        raise InvalidRequest(f"{target} is a graph, which has no methods; leave out --method")
    handle = serve.run(app, route_prefix=None).options(priority=level)
    return measure_app(handle.options(method_name=method) if method else handle, argument, load)


def _parse_input(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise InvalidRequest(
            f"""--input must be JSON, such as 7, '"text"' or '{{"a": 1}}'; got {text!r:.60}"""
        ) from None


def _parse_priority(text: str) -> float:
    with suppress(ValueError):
        return parse_priority(float(text))
    with renamed_fields({"priority": "--priority"}):
        return parse_priority(text)
