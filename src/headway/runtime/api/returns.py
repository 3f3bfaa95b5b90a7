"""`num_returns=0` and `num_returns="dynamic"`. To a backend, both are work with one result."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headway.runtime.backend import Arguments, RemoteCode
from headway.runtime.core.signatures import bind_method
from headway.runtime.options import MethodOptions, TaskOptions, retried_classes
from headway.runtime.refs import DynamicObjectRefGenerator, ObjectRef
from headway.runtime.session import current_backend

SPECIAL_RETURNS = frozenset([0, "dynamic"])

_Retried = tuple[type[BaseException], ...]
"""These exceptions fail the whole task, since that is what makes it run again."""


def submit_special(
    code: RemoteCode, collecting: RemoteCode, arguments: Arguments, options: TaskOptions
) -> Any:
    """`collecting` is `collect_task`, with `code`'s name and function as its first arguments."""
    single, (args, kwargs) = replace(options, num_returns=1), arguments
    if options.num_returns:
        return current_backend().submit(
            collecting, ((retried_classes(options), *args), kwargs), single
        )
    current_backend().submit(code, arguments, single)
    return None


def call_special(actor: ObjectRef, name: str, arguments: Arguments, options: MethodOptions) -> Any:
    single, (args, kwargs) = replace(options, num_returns=1), arguments
    if options.num_returns:
        arguments = (_collect_method, name, retried_classes(options), *args), kwargs
        return current_backend().call(actor, "__ray_call__", arguments, single)
    current_backend().call(actor, name, arguments, single)
    return None


def collect_task(
    name: str, function: Callable[..., Any], retried: _Retried, /, *args: Any, **kwargs: Any
) -> Any:
    """Stores each value as it is yielded, so that the worker holds only one at a time."""
    items = function(*args, **kwargs)
    if inspect.isasyncgen(items):
        return _collect_async(name, items, retried)
    items, refs = iter(items), []
    try:
        for item in items:
            refs.append(current_backend().put(item))
    except retried:
        raise
    except Exception as error:
        refs.append(_failed_ref(name, error))
    return DynamicObjectRefGenerator(refs)


def _collect_method(instance: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = bind_method(inspect.getattr_static(type(instance), name), instance)
    return collect_task(name, method, *args, **kwargs)


async def _collect_async(name: str, items: Any, retried: _Retried) -> DynamicObjectRefGenerator:
    refs = []
    try:
        async for item in items:
            refs.append(current_backend().put(item))
    except retried:
        raise
    except Exception as error:
        refs.append(_failed_ref(name, error))
    return DynamicObjectRefGenerator(refs)


def _failed_ref(name: str, error: Exception) -> ObjectRef:
    from headway.runtime.core.results import pack_error  # `import headway` loads no pickler

    client: Any = current_backend()
    (value,) = pack_error(name, error, 1)
    with client.loop:
        ref: ObjectRef = client.objects.put(value)
    return ref
