"""`headway status`."""

import json
from contextlib import closing
from typing import Annotated

from typer import Option

from headway.cli.serve import DEFAULT_URL


def status(
    url: Annotated[str, Option(help="The server's address.")] = DEFAULT_URL,
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print what GET /status returns.")] = False,
) -> None:
    """Show a server's deployments and their replicas."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from headway.cli.remote import RemoteServer

    with closing(RemoteServer(url, api_key)) as server:
        report = server.status()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    table = Table(box=None, pad_edge=False)
    for title in ("app", "deployment", "state", "pid", "node"):
        table.add_column(title, overflow="fold")
    for each in report["deployments"]:
        for replica in each["replicas"] or [{"state": "no replicas"}]:
            cells = (
                each["app"],
                each["name"],
                replica["state"],
                replica.get("pid"),
                replica.get("node"),
            )
            table.add_row(*(Text(str(cell or "")) for cell in cells))
    Console().print(table)
    for each in report["deployments"]:
        if each["error"]:
            print(f"{each['name']}: {each['error']}")
