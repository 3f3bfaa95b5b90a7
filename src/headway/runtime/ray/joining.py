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
from headway.runtime.ray.addresses import CLIENT
from headway.runtime.ray.client import RayClient
from headway.telemetry import logs

atexit.register(session.shutdown)  # again, so that it runs before the hook that Ray has just set


def join(
    address: str,
    starvation: tuple[float, float],
    program: ProgramOptions,
    undo: ExitStack,
    *,
    is_fixed: bool,
) -> RayClient:
    """On success the client takes over `undo`, and unwinds it at its shutdown."""
    if ray.is_initialized():
        raise RaySystemError(
            "this process, or the one that it was forked from, is connected to Ray already; call "
            'ray.shutdown() first, or start children with "spawn"'
        )
    namespace = program.namespace or f"anonymous-{secrets.token_hex(6)}"
    undo.callback(internals.disconnect)
    logs.take_over("ray")
    with _explained(address), ExitStack() as meanwhile:
        internals.load_token()
        if not address.startswith(CLIENT) and _own_node(address).address == LOOPBACK:
            meanwhile.enter_context(internals.on_loopback())
        ray.init(
            address,
            namespace=namespace,
            runtime_env=dict(program.runtime_env or {}),
            configure_logging=not logs.current_format(),
            logging_level=logging.WARNING,
        )
    return RayClient(
        address, namespace, starvation, is_fixed=is_fixed, disconnect=undo.pop_all().close
    )


def _own_node(address: str) -> internals.Member:
    """A program needs a node on its machine, and Ray would wait a minute for one."""
    head = internals.Head(address)
    head.check_versions()
    here = internals.local_node_ids()
    for member in head.members():
        if member.id in here and member.left is None:
            return member
    raise RaySystemError(
        f"this machine is not a node of the cluster at {address!r}; add it with `ray start "
        f"--address={address}`, or join from outside with ray://HOST:10001"
    )


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except HeadwayError:
        raise
    except ray.exceptions.AuthenticationError:
        raise RaySystemError(
            f"the token for the cluster at {address!r} is missing or wrong; put what `ray "
            "get-auth-token` prints on its head in ~/.ray/auth_token, or in RAY_AUTH_TOKEN"
        ) from None
    except Exception as error:  # Ray's have no common class
        match re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error)):
            case [(its_ray, its_python), (our_ray, our_python)]:
                problem = (
                    f"it runs Ray {its_ray} on Python {its_python}, and this program has Ray "
                    f"{our_ray} on Python {our_python}; install the same versions"
                )
            case _:
                problem = internals.one_line(error)
        raise RaySystemError(f"cannot join the cluster at {address!r}: {problem}") from None
