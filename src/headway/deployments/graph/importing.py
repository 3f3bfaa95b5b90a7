"""Finds the app that `module:name` stands for."""

import re
import sys
import traceback
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from headway.deployments.graph.nodes import Application, CallNode, Deployment
from headway.exceptions import DeploymentFailedError, InvalidRequest

BoundApp = Application | CallNode

_TARGET = re.compile(r"(?P<module>[^\W\d][\w.]*|.+\.py):(?P<name>[^\W\d][\w.]*)")


def names_app(target: str) -> bool:
    """Whether a command's argument is `module:name`, and not a file's path."""
    return bool(_TARGET.fullmatch(target)) and not Path(target).exists()


def import_app(target: str) -> BoundApp:
    """The module is looked for in the current folder too. It may also be a file's path."""
    if not (match := _TARGET.fullmatch(target)):
        raise InvalidRequest(f"name the app as module:variable, such as main:app; got {target!r}")
    module, folder = match["module"], Path.cwd()
    if module.endswith(".py"):
        module, folder = Path(module).stem, Path(module).parent.absolute()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        loaded = import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise InvalidRequest(f"there is no module {module} in {folder}, or installed") from None
        frames = traceback.TracebackException.from_exception(error)
        frames.stack[:] = [f for f in frames.stack[1:] if "importlib" not in f.filename]
        text = "".join(frames.format()).rstrip()
        raise DeploymentFailedError(f"importing {module} failed:\n{text}") from None
    wanted, found = Path(match["module"]), getattr(loaded, "__file__", None)
    if wanted.suffix == ".py" and wanted.exists() and not (found and wanted.samefile(found)):
        raise InvalidRequest(
            f"the module name {module} is taken by {found or 'Python itself'}; rename {wanted}"
        )
    try:
        app = attrgetter(match["name"])(loaded)
    except AttributeError:
        bound = [name for name, each in vars(loaded).items() if isinstance(each, BoundApp)]
        advice = f"; it has {', '.join(bound)}" if bound else ""
        raise InvalidRequest(f"{module} has no variable {match['name']}{advice}") from None
    if not isinstance(app, BoundApp):
        what = app.name if isinstance(app, Deployment) else "MyDeployment"
        raise InvalidRequest(f"{target} is not a bound deployment; write app = {what}.bind(...)")
    return app
