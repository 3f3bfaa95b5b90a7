"""Namespaces that keep a benchmark from the rest of the machine.

Some servers bind every interface or report usage, so they get a network with only loopback.
"""

import fcntl
import os
import socket
import struct
import sys
from typing import NoReturn

from headway.exceptions import HeadwayError

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_IFREQ = struct.Struct("16sh22x")  # the interface's name, its flags, and the rest of a union


def exec_isolated(module: str, *arguments: str) -> NoReturn:
    """Replaces this process with `python -m module`, which must call `bring_up_loopback`."""
    _exec_unshared("--net", module, arguments)


def exec_with_own_mounts(module: str, *arguments: str) -> NoReturn:
    """Replaces this process with `python -m module`, whose mounts nobody else sees."""
    _exec_unshared("--mount", module, arguments)


def _exec_unshared(namespace: str, module: str, arguments: tuple[str, ...]) -> NoReturn:
    # Anyone but root needs a user namespace to own the other.
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", namespace, *as_root, sys.executable, "-m", module, *arguments]
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        raise HeadwayError("this needs Linux, and `unshare` from util-linux") from None


def bring_up_loopback() -> None:
    """A new namespace starts with its loopback down."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _IFF_UP))
