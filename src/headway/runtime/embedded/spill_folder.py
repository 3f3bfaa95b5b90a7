"""The folder on disk that takes the values for which an embedded runtime's store has no room."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from headway.exceptions import InvalidRequest

_PREFIX = "headway-spill-"
_IN_MEMORY = {"tmpfs", "ramfs"}


class SpillFolder:
    """Only its user can enter it. The launcher removes it when the runtime ends.

    The folder is locked for as long as its program lives, so if the launcher was killed too, the
    next runtime can tell that the folder is abandoned.
    """

    def __init__(self, parent: Path) -> None:
        _remove_abandoned(parent)
        hidden = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))  # until it is locked
        self._lock = os.open(hidden, os.O_RDONLY)
        with suppress(OSError):  # a file system without locks, where nothing counts as abandoned
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = hidden.rename(hidden.with_name(hidden.name[1:]))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def create_spill_folder(chosen: str | os.PathLike[str] | None) -> SpillFolder | None:
    """In `chosen`, or else among the temporary files. None if no such place can be written."""
    if chosen is not None:
        try:
            Path(chosen).mkdir(parents=True, exist_ok=True)
            return SpillFolder(Path(chosen).resolve())
        except OSError as error:
            raise InvalidRequest(
                f"object_spilling_directory {os.fspath(chosen)!r} cannot be used: {error.strerror}",
                "object_spilling_directory",
            ) from None
    in_memory = _devices_in_memory()
    for name in (os.environ.get("TMPDIR") or "/tmp", "/var/tmp", "~/.cache", "~"):
        with suppress(OSError, RuntimeError):  # the latter if there is no home
            parent = Path(name).expanduser().resolve()
            if parent.stat().st_dev not in in_memory:
                return SpillFolder(parent)
    return None


def _devices_in_memory() -> set[int]:
    """Many systems keep /tmp in memory, where spilling would save none."""
    devices = set()
    with suppress(OSError):  # only Linux has the file
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.partition(" - ")[2].partition(" ")[0] in _IN_MEMORY:
                devices.add(os.makedev(*map(int, mount.split()[2].split(":"))))
    return devices


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # its program is running, or has just removed it
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(lock)
