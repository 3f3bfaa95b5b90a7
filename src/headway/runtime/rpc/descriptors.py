"""A process's limit on file descriptors, and what it does when it has run out of them."""

import errno
import os
import resource
from contextlib import suppress

from headway.exceptions import RaySystemError

RETRY_SECONDS = 0.1
"""Between tries to accept, connect or start a worker. Nothing announces a free descriptor."""
PATIENCE_SECONDS = 2.0
"""How long work waits for a descriptor before it fails."""


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def out_of_descriptors(action: str) -> RaySystemError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return RaySystemError(
        f"process {os.getpid()} has run out of file descriptors, so it cannot {action}; close "
        f"files and connections, or raise its limit of {limit:,} with ulimit -n"
    )


def allow_many_files() -> None:
    """Each actor, worker and mapped value takes a descriptor, and 1,024 is a common limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
