"""The keys that a server accepts."""

import logging
import signal
from hashlib import sha256
from pathlib import Path
from secrets import compare_digest

from headway.exceptions import InvalidRequest
from headway.server.callers import OPERATOR, Caller
from headway.server.key_file import KEY_RULE, is_key, read_key_file

logger = logging.getLogger("headway.serve")


class Keys:
    """It keeps only digests, so it is safe to show and to send to another process."""

    def __init__(self, api_key: str | None = None, path: Path | None = None) -> None:
        """`api_key` is an admin's, beside those in the file. Raises `InvalidRequest`."""
        check_key("api_key", api_key)
        self._admins = {} if api_key is None else {_digest(api_key.encode()): OPERATOR}
        self._path = path and path.expanduser().absolute()
        self._callers = self._read()

    def caller(self, key: bytes) -> Caller | None:
        """It compares digests of one length with every key's, so its time says nothing of them."""
        digest = _digest(key)
        found = [each for known, each in self._callers.items() if compare_digest(known, digest)]
        return found[0] if found else None

    def replace(self, other: "Keys") -> None:
        vars(self).update(vars(other))

    def reload(self) -> None:
        try:
            self._callers = self._read()
        except InvalidRequest as error:
            logger.error("The old keys stay in force: %s", error)
        else:
            logger.warning("Reloaded %s. Keys in force: %d.", self._path, len(self._callers))

    def reload_on_hangup(self) -> None:
        """From now on, rather than from when the server listens: the signal would end its start."""
        signal.signal(signal.SIGHUP, lambda *_: self.reload())

    def _read(self) -> dict[bytes, Caller]:
        listed = read_key_file(self._path) if self._path else {}
        # The file goes last, so that a key that is in both has the limits that were written for it.
        return self._admins | {_digest(key.encode()): caller for key, caller in listed.items()}


def check_key(name: str, key: str | None) -> None:
    if key is not None and not is_key(key):
        raise InvalidRequest(f"{name} must be {KEY_RULE}", name)


def _digest(key: bytes) -> bytes:
    return sha256(key).digest()
