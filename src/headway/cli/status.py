"""`headway status`."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Annotated, Any

from typer import Option

from headway.cli.serve import DEFAULT_URL

LATEST_EVENTS = 5


def status(
    url: Annotated[str, Option(help="The server's address.")] = DEFAULT_URL,
    api_key: Annotated[str | None, Option(help="An admin's key.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print what GET /status returns.")] = False,
) -> None:
    """Show a server's deployments, their replicas and its cluster."""
    from headway.client.connection import RemoteServer

    with closing(RemoteServer(url, api_key)) as server:
        report = server.status()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    _print_table(
        ("app", "deployment", "state", "pid", "node"),
        (
            (each["app"], _title(each), replica["state"], replica.get("pid"), replica.get("node"))
            for each in report["deployments"]
            for replica in each["replicas"] or [{"state": "no replicas"}]
        ),
    )
    for each in report["deployments"]:
        if each["error"]:
            print(f"{each['name']}: {each['error']}")
    for death in report["deaths"][-LATEST_EVENTS:]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(death["time"]))
        print(f"{when} {death['deployment']} (pid {death['pid']}) was replaced: {death['cause']}")
    if problem := report["problem"]:
        print(f"This may be out of date: {problem}")
    print()
    if cluster := report.get("cluster"):
        _print_cluster(cluster)
    else:
        print("The cluster's head does not answer.")


def _title(deployment: Mapping[str, Any]) -> str:
    layers = deployment.get("layers")
    return f"{deployment['name']}{' (layers {} to {})'.format(*layers) if layers else ''}"


def _print_cluster(cluster: Mapping[str, Any]) -> None:
    _print_table(
        ("node", "address", "in use"),
        ((node["id"], node["address"], _usage(node["usage"])) for node in cluster["nodes"]),
    )
    print()
    print(f"In all: {_usage(cluster['usage'])}")
    for line in _waiting(cluster):
        print(line)
    for event in cluster["events"][-LATEST_EVENTS:]:
        print(event)


def _waiting(cluster: Mapping[str, Any]) -> Iterator[str]:
    for each in cluster["pending_demand"]:
        yield f"Waiting: {each['count']} x {_bundle(each['resources'])}"
    for group in cluster["pending_placement_groups"]:
        bundles = ", ".join(map(_bundle, group["bundles"]))
        yield f"Waiting: a {group['strategy']} placement group of {bundles}"
    for bundle, count in Counter(map(_bundle, cluster["resource_requests"])).items():
        yield f"Requested: {count} x {bundle}"


def _bundle(amounts: Mapping[str, float]) -> str:
    return "{" + ", ".join(f"{name}: {amount:g}" for name, amount in amounts.items()) + "}"


def _usage(usage: Mapping[str, list[float]]) -> str:
    return ", ".join(
        f"{used / 2**30:.1f}/{total / 2**30:.1f} GiB {name}"
        if name in ("memory", "object_store_memory")
        else f"{used:g}/{total:g} {name}"
        for name, (used, total) in usage.items()
        if not name.startswith("node:")
    )


def _print_table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell or "")) for cell in row))
    Console().print(table)
