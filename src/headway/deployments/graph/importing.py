"""Finds the app that `module:name` stands for, and calls it if it is a builder function."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, get_type_hints

from headway.deployments.graph.nodes import Application, CallNode, Deployment
from headway.exceptions import DeploymentFailedError, InvalidRequest

BoundApp = Application | CallNode
Builder = Callable[..., object]

_TARGET = re.compile(r"(?P<module>[^\W\d][\w.]*|.+\.py):(?P<name>[^\W\d][\w.]*)")


def names_app(target: str) -> bool:
    """Whether a command's argument is `module:name`, and not a file's path."""
    return bool(_TARGET.fullmatch(target)) and not Path(target).exists()


def import_app(target: str, arguments: Mapping[str, Any] | None = None) -> BoundApp:
    return bind_app(import_target(target), target, arguments or {})


def import_target(target: str) -> BoundApp | Builder:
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
        raise _failure(f"importing {module}", error) from None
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
    if not (isinstance(app, BoundApp | partial) or inspect.isroutine(app)):
        what = app.name if isinstance(app, Deployment) else "MyDeployment"
        raise InvalidRequest(f"{target} is not a bound deployment; write app = {what}.bind(...)")
    return app


def bind_app(found: BoundApp | Builder, target: str, arguments: Mapping[str, Any]) -> BoundApp:
    """A builder gets the arguments as a dict, or as the pydantic model in its annotation."""
    parameters = [] if isinstance(found, BoundApp) else inspect.signature(found).parameters
    if arguments and not parameters:
        raise InvalidRequest(
            f"{target} takes no args, but got {', '.join(arguments)}; name a function that has one "
            "parameter and returns the app"
        )
    if isinstance(found, BoundApp):
        return found
    given = [_as_annotated(found, name, arguments, target) for name in list(parameters)[:1]]
    try:
        inspect.signature(found).bind(*given)
    except TypeError:
        raise InvalidRequest(f"{target} must take all of its args in one parameter") from None
    try:
        app = found(*given)
    except Exception as error:
        raise _failure(f"calling {target}", error) from None
    if not isinstance(app, BoundApp):
        raise InvalidRequest(f"{target} must return what bind(...) returns; got {app!r:.60}")
    return app


def _as_annotated(builder: Builder, name: str, arguments: Mapping[str, Any], target: str) -> Any:
    from pydantic import BaseModel, ValidationError

    model = inspect.signature(builder).parameters[name].annotation
    with suppress(NameError, TypeError):  # such as a name that only a type checker imports
        model = get_type_hints(builder).get(name)
    if not (inspect.isclass(model) and issubclass(model, BaseModel)):
        return dict(arguments)
    try:
        return model.model_validate(arguments)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        subject = f"the argument {key}" if key else "the arguments"
        raise InvalidRequest(f"{subject} of {target}: {error['msg']}", f"args.{key}") from None


def _failure(action: str, error: Exception) -> DeploymentFailedError:
    """Has the traceback of the user's code alone."""
    frames = traceback.TracebackException.from_exception(error)
    frames.stack[:] = [f for f in frames.stack[1:] if "importlib" not in f.filename]
    return DeploymentFailedError(f"{action} failed:\n{''.join(frames.format()).rstrip()}")
