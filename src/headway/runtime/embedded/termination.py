"""What SIGTERM does to the launcher and its workers.

A service manager sends it to all of a program's processes at once, and the program then needs its
workers while it drains. So the launcher never ends on it, and leaves a mark that it came. A worker
that finds the mark carries on. One that does not was signalled alone, and ends.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

MARK_SECONDS = 90
"""How long the mark counts, which is how long systemd gives a program to stop."""
WAIT_SECONDS = 1
"""How long a worker looks for the mark, since it may have had the signal before the launcher."""
_MARK = "terminating"  # a folder, which takes no descriptor to make or to find


def leave_mark(folder: Path) -> None:
    with suppress(OSError):
        (folder / _MARK).mkdir(exist_ok=True)
        os.utime(folder / _MARK)


def outlast_shared_sigterm(folder: Path) -> None:
    """For a worker. It sets a handler, since its subprocesses would inherit an ignored signal."""
    forking = threading.local()

    def handle(*_: object) -> None:
        give_up_at = time.monotonic() + WAIT_SECONDS
        while not _is_marked(folder):
            if time.monotonic() > give_up_at:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.005)

    # Blocked over a fork, or a child that is terminated at once would lose the signal.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_default)


def _is_marked(folder: Path) -> bool:
    try:
        return time.time() - (folder / _MARK).stat().st_mtime < MARK_SECONDS
    except OSError:
        return False
