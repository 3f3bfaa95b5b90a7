"""`headway graph`."""

from contextlib import closing
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from headway.cli.serve import DEFAULT_URL
from headway.cli.targets import parse_targets
from headway.exceptions import InvalidRequest


class GraphFormat(StrEnum):
    TEXT = "text"
    MERMAID = "mermaid"


def graph(
    target: Annotated[
        str | None, Argument(help="The app, as module:variable.", metavar="[MODULE:APP]")
    ] = None,
    arguments: Annotated[
        list[str] | None, Argument(help="A builder function's arguments.", metavar="[KEY=VALUE]...")
    ] = None,
    url: Annotated[str, Option(help="The server to draw, if no app is given.")] = DEFAULT_URL,
    api_key: Annotated[str | None, Option(help="An admin's key.")] = None,
    format: Annotated[GraphFormat, Option(help="How to draw it.")] = GraphFormat.TEXT,
) -> None:
    """Draw an app without starting it, or what a server is running and where."""
    from headway.cli import drawing
    from headway.deployments.graph.importing import import_app

    if target:
        targets, config = parse_targets([target, *(arguments or [])])
        if config or len(targets) != 1:
            raise InvalidRequest("give one app, as module:variable or module:builder KEY=VALUE")
        layout = drawing.of_app(import_app(*targets[0]))
    else:
        from headway.client.connection import RemoteServer

        with closing(RemoteServer(url, api_key)) as server:
            layout = drawing.of_running(server.status()["deployments"])
    print((drawing.as_text if format is GraphFormat.TEXT else drawing.as_mermaid)(layout))
