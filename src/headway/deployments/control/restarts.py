"""Whether `serve.run` replaces the replicas of an app in which nothing has changed."""

import logging
from collections import Counter

from headway.deployments.graph.pickling import fingerprint
from headway.deployments.specs import AppSpec
from headway.runtime.session import current_backend

logger = logging.getLogger("headway.serve")


def digest_of(app: AppSpec) -> str:
    """Equal for apps with the same code, options and prefix."""
    parts = [(spec.key, spec.pinned, spec.options, spec.user_config) for spec in app.deployments]
    return fingerprint((parts, app.entrypoint.route_prefix, app.entrypoint.flow))


def can_restart(app: AppSpec) -> bool:
    """Whether the app has users' deployments, and room for a replica of each beside the old."""
    users = [spec for spec in app.deployments if not spec.traits.is_built_in]
    needed = Counter[str]()
    for spec in users:
        needed.update(spec.options.actor_options().demand.amounts())
    free = current_backend().resources()[1] if needed else {}
    if lacking := [name for name, amount in needed.items() if round(amount, 4) > free.get(name, 0)]:
        logger.warning(
            "The app %s is unchanged, and keeps its replicas, since no %s is free for new ones. "
            "To restart it, delete it first.",
            *(app.name, lacking[0]),
        )
    return bool(users) and not lacking
