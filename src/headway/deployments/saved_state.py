"""What one of the system's own actors keeps in a file, to go on from when it is restarted."""

import logging
import os
import pickle
from pathlib import Path
from typing import Generic, TypeVar

from headway.exceptions import StorageError
from headway.runtime.session import current_backend

logger = logging.getLogger("headway.serve")

T = TypeVar("T")


class SavedState(Generic[T]):
    """The file is in the runtime's private folder, so the actor must stay on one machine."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load(self) -> T | None:
        """None in the actor's first life. Raises `StorageError` if the last save failed."""
        try:
            pickled = self._path.read_bytes()
        except FileNotFoundError:
            return None
        if not pickled:
            raise StorageError(f"its state could not be saved in {self._path.parent}")
        state: T = pickle.loads(pickled)
        return state

    def save(self, state: T) -> bool:
        """A failure empties the file, since an older state would bring back old apps or keys."""
        draft = self._path.with_suffix(".draft")
        try:
            draft.write_bytes(pickle.dumps(state))
            draft.replace(self._path)
        except OSError as error:
            logger.debug("%s could not be saved: %s", self._path, error)
            draft.unlink(missing_ok=True)
            self._path.touch()
            os.truncate(self._path, 0)  # it needs neither space nor a file descriptor
            return False
        return True

    @property
    def _path(self) -> Path:
        return current_backend().scratch / self._name
