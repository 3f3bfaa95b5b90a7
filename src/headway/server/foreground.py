"""What `headway serve` does: deploys its targets, and answers HTTP until a signal."""

import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from headway.deployments import apps
from headway.deployments.specs import Table
from headway.runtime.session import announce, current_backend
from headway.server.listener import Listener


def serve_until_stopped(
    targets: Mapping[str, Any],
    listener: Listener,
    api_key: str | None,
    data_dir: Path | None,
    on_ready: Callable[[Table], None],
) -> None:
    """`targets` are bound apps, by name."""
    changes = [apps.begin_deploy(root, name, ...)[1] for name, root in targets.items()]

    # These load while the replicas start.
    from headway.server.app import create_app
    from headway.server.runner import HttpServer

    apps.finish_all(changes)
    app, directory = create_app(api_key=api_key)
    table = directory.fetch()
    announce()
    gc.freeze()  # or a full collection would stall every stream to walk start-up's objects
    server = HttpServer(app, listener, lambda: on_ready(table), handles_signals=True)
    server.run([listener.socket])
    if current_backend().is_cluster:  # where apps outlive this program, and others' must
        for name in targets:
            apps.delete(name)
    elif server.drained:
        apps.delete_all()
