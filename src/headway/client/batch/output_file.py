"""The output file, and the folder beside it from which an interrupted run resumes."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headway.exceptions import InvalidRequest

_ID_START = b'{"id":"batch_req_'


class OutputFile:
    """Each result's id contains the command's fingerprint, so a rerun recognises its own output."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self.folder = Path(f"{path}.headway")
        self._fingerprint = fingerprint
        self._signature = _ID_START + fingerprint.encode()
        self._marker = self.folder / "headway-run"

    def is_written(self) -> bool:
        """Whether this command's output exists. Raises if any other file has its name."""
        if self.path.is_file():
            with self.path.open("rb") as file:
                start = file.read(len(self._signature))
            if start in (b"", self._signature):
                return bool(start)
        elif not self.path.exists():
            return False
        raise InvalidRequest(
            f"{self.path} exists, and is not this command's output; choose another name, or move it"
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder for the block, and then removes it unless it has a run to resume."""
        self.folder.mkdir(exist_ok=True)
        if any(self.folder.iterdir()) and not self._marker.exists():
            raise InvalidRequest(
                f"{self.folder} exists, and is not this command's; choose another name, or move it"
            )
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequest(f"another run is writing {self.path}") from None
            if self.run and not self.has_begun:
                raise InvalidRequest(
                    f"an unfinished run for {self.path} had other input or options; finish that "
                    f"one, choose another name, or delete {self.folder}"
                )
            try:
                self._marker.touch()
                yield
            finally:
                if not self.run:
                    shutil.rmtree(self.folder)

    @property
    def run(self) -> str:
        """The name by which the run's batch is found. It is empty until the run begins."""
        return self._marker.read_text() if self._marker.exists() else ""

    @property
    def has_begun(self) -> bool:
        """Whether a run with this input and these options is unfinished."""
        return self.run.startswith(self._fingerprint)

    def begin_run(self) -> str:
        self._marker.write_text(name := f"{self._fingerprint}-{secrets.token_hex(8)}")
        return name

    def end_run(self) -> None:
        self._marker.write_text("")

    def write(self, lines: Iterable[bytes]) -> None:
        """The file appears whole, or not at all."""
        draft = self.folder / "output"
        with draft.open("wb") as file:
            file.writelines(self._signature + line[len(self._signature) :] for line in lines)
            file.flush()
            os.fsync(file.fileno())
        self.is_written()  # raises if another file has taken the name during the run
        shutil.move(draft, self.path.resolve())
