"""`headway bench`: measures any OpenAI-compatible server."""

from pathlib import Path
from typing import Annotated

import typer

from headway.bench.names import Workload
from headway.exceptions import HeadwayError


def bench(
    url: Annotated[str, typer.Option(help="The server's address, with or without /v1.")],
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to ask for.", show_default="the first listed")
    ] = None,
    workload: Annotated[
        list[Workload] | None,
        typer.Option(help="A workload to run; repeat the option for more.", show_default="all"),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each workload.")] = 3,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds to allow each request.")] = 600,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write every measurement as JSON.")
    ] = None,
) -> None:
    """Measure an OpenAI-compatible server: throughput, and urgent requests beside a bulk job."""
    from rich.console import Console

    from headway.bench.client import Client
    from headway.bench.runner import run_once, warm_up
    from headway.bench.table import results_table

    if output is not None and not output.parent.is_dir():
        raise HeadwayError(f"cannot write {output}: there is no folder {output.parent}")
    client = Client(url, api_key=api_key, model=model, timeout=timeout)
    # One redraw a second: a livelier spinner would take time from a server on the same cores.
    with Console(stderr=True).status("warming up", refresh_per_second=1) as status:
        results = warm_up(client)
        for name in dict.fromkeys(workload or Workload):
            for repeat in range(1, repeats + 1):
                status.update(f"{name}, run {repeat} of {repeats}")
                run_once(client, name, results)
    Console().print(results_table(results))
    if output is not None:
        try:
            output.write_text(results.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise HeadwayError(f"cannot write {output}: {error.strerror}") from error
