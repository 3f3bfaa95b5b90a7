"""A server's log: one line an event, as text or JSON, with the id of the request behind it."""

import json
import logging
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from headway.urgency import current_urgency
from headway.validation.values import is_finite_number

Format = Literal["text", "json"]

_NOISY_LOGGERS = (
    *("anthropic", "asyncio", "filelock", "hpack", "httpcore", "httpcore2", "httpx", "httpx2"),
    *("huggingface_hub", "openai", "opentelemetry", "python_multipart", "urllib3", "uvicorn"),
)
"""Below a warning, these report URLs, headers and bodies, or their own inner workings."""
STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "asctime", "message"}
"""Whatever else a record has was given as `extra`."""
_NEEDS_ESCAPE = re.compile(r"[^ -\[\]-~]")
_TRACEBACK = re.compile(r"\n(?=Traceback \(most recent call last\):\n)")
_RAY_MARKERS = re.compile(r":(?=info_message:)|_(?=_ray_tqdm_magic_token__)")
"""Ray cuts or hides a worker's line that has one of these anywhere."""


def configure(format: Format, level: int) -> None:
    """Sends all of this process's logs, warnings and threads' failures to standard error."""
    logging.basicConfig(level=level, handlers=[_LineHandler(format, level)], force=True)
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(max(level, logging.WARNING))
    logging.captureWarnings(True)
    threading.excepthook = _thread_failed
    sys.unraisablehook = _unraisable


def current_format() -> Format | None:
    """None unless `configure` has been called, as in a program that sets up its own logging."""
    return next(
        (each.style for each in logging.root.handlers if isinstance(each, _LineHandler)), None
    )


def take_over(name: str) -> None:
    """Routes the logs of a library that installs its own handler through the root handler."""
    if current_format():
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
        logger.setLevel(max(logger.level, logging.WARNING))


def dedicate(
    name: str,
    format: Format,
    level: int | str,
    fields: Mapping[str, object],
    attributes: Sequence[str],
    file: Path | None,
) -> None:
    """Gives a logger its own format and level, on standard error and in `file`.

    Each line has `fields`, and these `attributes` of its record. Handlers that others added stay.
    """
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(file, encoding="utf-8"))
    logger = logging.getLogger(name)
    for old in [each for each in logger.handlers if isinstance(each.formatter, _LineFormatter)]:
        logger.removeHandler(old)
        old.close()
    for handler in handlers:
        handler.setFormatter(_LineFormatter(format, fields, attributes))
        logger.addHandler(handler)
    logger.setLevel(level or 1)  # at 0, it would take its parent's level
    logger.propagate = False


class _LineHandler(logging.StreamHandler[Any]):
    def __init__(self, style: Format, level: int) -> None:
        super().__init__(sys.stderr)
        self.style = style
        self.setLevel(level)
        self.setFormatter(_LineFormatter(style, {}, ()))


class _LineFormatter(logging.Formatter):
    def __init__(
        self, style: Format, fields: Mapping[str, object], attributes: Sequence[str]
    ) -> None:
        super().__init__()
        self.style, self._fields, self._attributes = style, fields, attributes

    def format(self, record: logging.LogRecord) -> str:
        created = datetime.fromtimestamp(record.created, UTC)
        head = {
            "time": created.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
        }
        asked = {name: _json_safe(getattr(record, name, None)) for name in self._attributes}
        fields = {**self._fields, **asked, **_fields(record)}
        fields = {name: value for name, value in fields.items() if name not in head}
        message, traceback = _message_and_traceback(record)
        if self.style == "json":
            tail = {"message": message} | ({"traceback": traceback} if traceback else {})
            line = json.dumps(head | fields | tail)
        else:
            # The fields come first, so that no message can pass for one.
            line = "{time} {level} {logger}[{pid}]".format_map(head)
            line += "".join(f" {name}={_quote(value)}" for name, value in fields.items())
            line = _NEEDS_ESCAPE.sub(_escape, f"{line}: {message}\n{traceback}".rstrip())
        return _RAY_MARKERS.sub(lambda mark: f"\\u{ord(mark[0]):04x}", line)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {
        name: _json_safe(value)
        for name, value in vars(record).items()
        if name not in STANDARD_FIELDS and not name.startswith("_")
    }
    if origin := current_urgency().origin:
        own = {"request_id": origin.request_id, "trace_id": origin.trace_id}
        fields |= {name: value for name, value in own.items() if value}
    return fields


def _json_safe(value: object) -> object:
    is_plain = value is None or isinstance(value, int | str) or is_finite_number(value)
    return value if is_plain and type(value).__module__ == "builtins" else str(value)


def _message_and_traceback(record: logging.LogRecord) -> tuple[str, str]:
    """An error from another process carries its traceback in its message, so that is split off."""
    message, *remote = _TRACEBACK.split(record.getMessage(), maxsplit=1)
    failure = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
    return message, "\n".join(filter(None, (*remote, failure, record.stack_info)))


def _quote(value: object) -> str:
    text = str(value)
    return text if re.fullmatch(r"[\w./{}-]+", text) else "'" + text.replace("'", "''") + "'"


def _escape(match: re.Match[str]) -> str:
    character = match[0]
    is_safe = character.isprintable() and character != "\\"
    return character if is_safe else character.encode("unicode_escape").decode()


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        logging.getLogger("headway").error("A thread failed", exc_info=failure.exc_value)


def _unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Python's own report would show the object at fault, and with it whatever that holds."""
    logging.getLogger("headway").error("An exception was ignored", exc_info=failure.exc_value)
