"""What a process does when it has run out of file descriptors."""

import errno
import os
import resource

from headway.exceptions import RaySystemError

RETRY_SECONDS = 0.1
"""Between tries to accept, connect or start a worker. Nothing announces a free descriptor."""
PATIENCE_SECONDS = 2.0
"""How long work waits for those before it fails."""


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def out_of_descriptors(action: str) -> RaySystemError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return RaySystemError(
        f"process {os.getpid()} has run out of file descriptors, so it cannot {action}; close "
        f"files and connections, or raise its limit of {limit:,} with ulimit -n"
    )
