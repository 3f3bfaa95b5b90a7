"""Pickles a deployment's code, and fingerprints it to tell whether it has changed.

`_Fingerprinter` relies on the layout of cloudpickle's reduce tuples and on pydantic's internal
attributes, so pyproject.toml bounds both libraries.
"""

import hashlib
import io
import pickle
import pkgutil
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from headway.deployments.graph.nodes import Deployment
from headway.runtime.api.graphs import GraphNode
from headway.runtime.rpc.reducers import reduce_special
from headway.runtime.rpc.serialization import reduce_code, users_file

# Class attributes that follow from the rest, and differ between runs of the same source.
_DERIVED = {
    "__firstlineno__",
    "__pydantic_core_schema__",
    "__pydantic_parent_namespace__",
    "__pydantic_serializer__",
    "__pydantic_validator__",
}
_UNPICKLABLE = pickle.PicklingError, RuntimeError, TypeError
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class _AppPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, extended to FastAPI apps. Each replica gets locks, thread pools and context
    variables of its own."""

    def __init__(self, file: io.BytesIO, has_ingress: bool) -> None:
        super().__init__(file)
        self._has_ingress = has_ingress

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            return reduce_code(obj)
        if special := reduce_special(obj):
            return special
        if type(obj) in _LOCKS:
            return _LOCKS[type(obj)], ()
        if type(obj) is threading.local:
            return threading.local, ()
        if type(obj) is ThreadPoolExecutor:
            workers, prefix = obj._max_workers, obj._thread_name_prefix
            return ThreadPoolExecutor, (workers, prefix, obj._initializer, obj._initargs)
        if type(obj) is ContextVar:
            return _reduce_variable(obj)
        starlette = sys.modules.get("starlette.datastructures")
        if starlette and type(obj) is starlette.State:  # unpickling one recurses
            return starlette.State, ({name: obj[name] for name in obj},)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        module = obj.__globals__.get("__name__", "") if type(obj) is FunctionType else ""
        if module.startswith("fastapi."):
            # A route is made of closures, which must see what `teach_fastapi_arrays` changes.
            make, (code, _, *others), *rest = reduced
            reduced[2][1]["__globals__"] = {}
            return make, (code, _GlobalsOf(module), *others), *rest
        if type(obj) is FunctionType and self._has_ingress:
            reduced[2][1]["__globals__"] |= _named_by_annotations(obj)
        elif isinstance(obj, type) and vars(obj).get("__pydantic_complete__"):
            # A model holds the variables of the function that defined it, and no longer needs them.
            reduced[2][0]["__pydantic_parent_namespace__"] = None
        return reduced


@dataclass
class _GlobalsOf:
    """Unpickles as a module's own namespace."""

    module: str

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (sys.modules[self.module],)


def _named_by_annotations(function: FunctionType) -> dict[str, Any]:
    """FastAPI evaluates string annotations, and cloudpickle keeps only the globals in the code."""
    texts = [each for each in function.__annotations__.values() if isinstance(each, str)]
    names = re.findall(r"(?<![.\w])\w+", " ".join(texts))
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    return {k: v for k, v in found.items() if not isinstance(v, Deployment | GraphNode)}


def globals_holding(value: object) -> list[tuple[str, str]]:
    """The module and name of each global variable that is `value`, outside the main script."""
    main = sys.modules["__main__"]
    return sorted(
        (module_name, name)
        for module_name, module in list(sys.modules.items())
        if type(module) is ModuleType and module is not main
        for name, each in list(vars(module).items())
        if each is value
    )


def _reduce_variable(variable: ContextVar[Any]) -> tuple[Any, ...]:
    """A module's variable is imported, since a copy would not be the one that the module sets."""
    for module, name in globals_holding(variable):
        return pkgutil.resolve_name, (f"{module}:{name}",)
    try:
        return partial(ContextVar, default=Context().run(variable.get)), (variable.name,)
    except LookupError:
        return ContextVar, (variable.name,)


class _DeploymentPickler(_AppPickler):
    """A deployment that a module defines is imported from it, and so shares that module's state."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and obj.__module__ != "__main__":
            wrapper = getattr(sys.modules.get(obj.__module__), obj.__qualname__, None)
            by_value = obj.__module__ in cloudpickle.list_registry_pickle_by_value()
            if type(wrapper) is Deployment and wrapper.func_or_class is obj and not by_value:
                return _import_deployed, (obj.__module__, obj.__qualname__)
        return super().reducer_override(obj)


def _import_deployed(module: str, name: str) -> Any:
    return getattr(import_module(module), name).func_or_class


class _Fingerprinter(_AppPickler):
    """Leaves out line numbers, and what differs between two runs of the same source."""

    def __init__(self, file: io.BytesIO, has_ingress: bool) -> None:
        super().__init__(file, has_ingress)
        self.imports_users_code = False

    def persistent_id(self, obj: Any) -> Any:
        """Makes strings and sets of strings canonical: from run to run, a set's order differs, and
        so does which equal strings are one object."""
        if type(obj) is str:
            return obj.encode(errors="surrogatepass")
        if type(obj) in (set, frozenset) and all(type(each) is str for each in obj):
            return ascii(sorted(obj)).encode()
        return None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            constants = [sorted(map(repr, c)) if type(c) is frozenset else c for c in obj.co_consts]
            return tuple, ([obj.co_code, obj.co_names, obj.co_varnames, constants],)
        if special := reduce_special(obj):  # it lacks the layout that is taken apart below
            return special
        reduced = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.imports_users_code |= bool(users_file(obj))
        elif isinstance(obj, type | FunctionType) and reduced is NotImplemented:
            self.imports_users_code |= bool(users_file(sys.modules.get(obj.__module__)))
        elif isinstance(obj, FunctionType):
            return tuple, ([obj.__code__],), *reduced[2:]  # without its module's path
        elif isinstance(obj, type) and len(reduced) > 2:
            # Without the random id by which cloudpickle knows a class that it has met before.
            members = {k: v for k, v in reduced[2][0].items() if k not in _DERIVED}
            return tuple, ([*reduced[1][:-2]],), members
        elif type(obj).__name__ == "TypeAdapter" and hasattr(obj, "_type"):
            return tuple, ([],), obj._type  # pydantic's schemas hold the addresses of classes
        return reduced


def dumps(value: object, what: str, *, has_ingress: bool = False) -> bytes:
    file = io.BytesIO()
    try:
        _DeploymentPickler(file, has_ingress).dump(value)
    except _UNPICKLABLE as error:
        raise TypeError(
            f"{what} cannot be pickled: {error}. Make such things as open files and connections "
            f"in the deployment's constructor{' or its lifespan' if has_ingress else ''}"
        ) from error
    return file.getvalue()


def fingerprint(value: object, *, has_ingress: bool = False) -> str:
    """Equal for the same code and values. When in doubt, it differs.

    If the code imports any of the user's modules, an edit to any that is loaded changes it.
    """
    file = io.BytesIO()
    pickler = _Fingerprinter(file, has_ingress)
    try:
        pickler.dump(value)
    except _UNPICKLABLE:  # such as a connection in the module that replicas import the code from
        file = io.BytesIO(dumps(value, "a deployment", has_ingress=has_ingress))
        pickler.imports_users_code = True
    digest = hashlib.sha256(file.getbuffer())
    if pickler.imports_users_code:
        main = sys.modules["__main__"]
        modules = [each for each in list(sys.modules.values()) if each is not main]
        for path in sorted(set(filter(None, map(users_file, modules)))):
            with suppress(OSError):
                digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:16]
