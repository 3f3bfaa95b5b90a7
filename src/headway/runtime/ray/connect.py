"""Connects this process to Ray, and turns each way of failing into one line."""

import atexit
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from headway.exceptions import HeadwayError, RaySystemError
from headway.runtime import session
from headway.runtime.cluster import LOOPBACK
from headway.runtime.options import ProgramOptions
from headway.runtime.ray import internals
from headway.runtime.ray.client import RayClient
from headway.runtime.ray.preflight import CLIENT_SCHEME
from headway.telemetry import logs

atexit.register(session.shutdown)  # again, so that it runs before Ray's own exit hook


def connect(
    address: str,
    starvation: tuple[float, float],
    program: ProgramOptions,
    cleanup: ExitStack,
    *,
    is_fixed: bool,
) -> RayClient:
    """On success the client takes over `cleanup`, and unwinds it at its shutdown."""
    if ray.is_initialized():
        raise RaySystemError(
            "this process, or the one that it was forked from, is connected to Ray already; call "
            'ray.shutdown() first, or start children with "spawn"'
        )
    namespace = program.namespace or f"anonymous-{secrets.token_hex(6)}"
    cleanup.callback(internals.disconnect)
    logs.take_over("ray")
    with _explaining_failure(address), ExitStack() as during_init:
        internals.load_token()
        if not address.startswith(CLIENT_SCHEME) and _own_node(address).address == LOOPBACK:
            during_init.enter_context(internals.on_loopback())
        ray.init(
            address,
            namespace=namespace,
            runtime_env=dict(program.runtime_env or {}),
            configure_logging=not logs.current_format(),
            logging_level=logging.WARNING,
        )
    client = RayClient(
        address, namespace, starvation, is_fixed=is_fixed, disconnect=cleanup.pop_all().close
    )
    client.transport.uses_sockets = not address.startswith(CLIENT_SCHEME)
    return client


def _own_node(address: str) -> internals.NodeInfo:
    """The cluster's node on this machine. A driver needs one, and Ray would wait a minute."""
    head = internals.ControlStore(address)
    head.check_versions()
    here = internals.local_node_ids()
    for node in head.nodes():
        if node.id in here and node.left is None:
            return node
    raise RaySystemError(
        f"this machine is not a node of the cluster at {address!r}; add it with `ray start "
        f"--address={address}`, or join from outside with ray://HOST:10001"
    )


@contextmanager
def _explaining_failure(address: str) -> Iterator[None]:
    try:
        yield
    except HeadwayError:
        raise
    except ray.exceptions.AuthenticationError:
        raise RaySystemError(
            f"the token for the cluster at {address!r} is missing or wrong; put what `ray "
            "get-auth-token` prints on its head in ~/.ray/auth_token, or in RAY_AUTH_TOKEN"
        ) from None
    except Exception as error:  # Ray's errors have no common class
        match re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error)):
            case [(its_ray, its_python), (our_ray, our_python)]:
                problem = (
                    f"it runs Ray {its_ray} on Python {its_python}, and this program has Ray "
                    f"{our_ray} on Python {our_python}; install the same versions"
                )
            case _:
                problem = internals.one_line(error)
        raise RaySystemError(f"cannot join the cluster at {address!r}: {problem}") from None
