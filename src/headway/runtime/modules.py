"""Users' own code: which modules are theirs to edit, and how their functions travel."""

import marshal
import sysconfig
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from headway import exceptions

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(exceptions.__file__).parent),  # Headway itself, in an editable install
)


def users_file(module: object) -> str | None:
    # By its dict, since a lazy module imports more when it is asked for an attribute.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return file if isinstance(file, str) and not file.startswith(_INSTALLED) else None


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    """For a pickler. cloudpickle would drop the file's name, which tracebacks need."""
    return marshal.loads, (marshal.dumps(code),)
