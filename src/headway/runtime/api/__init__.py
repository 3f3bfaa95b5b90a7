"""The functions of `headway` that Ray Core has too. They check their input, and call a backend."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, Literal, TypeVar, cast

from headway.exceptions import InvalidRequest
from headway.runtime import session
from headway.runtime.api.configs import JobConfig, LoggingConfig
from headway.runtime.api.remote import ActorClass, ActorHandle, RemoteFunction, WeakActorHandle
from headway.runtime.backend import RuntimeBackend, Waitable
from headway.runtime.cluster import ClusterStatus, Usage
from headway.runtime.options import ProgramOptions, RuntimeOptions, check_option, check_options
from headway.runtime.refs import ObjectRef
from headway.runtime.session import Context, current_backend
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand
from headway.validation.values import InvalidType, Rule, int_rule, is_a, number_rule, refusal

W = TypeVar("W", bound=Waitable)

_NO_EFFECT = {
    *("include_dashboard", "dashboard_host", "dashboard_port", "proxy_server_url"),
    *("configure_logging", "logging_level", "logging_format", "log_to_driver"),
    *("_temp_dir", "_plasma_directory", "_node_ip_address", "_node_name", "_metrics_export_port"),
    *("_redis_username", "_redis_password", "_skip_env_hook"),
}
"""Options of `ray.init` that change no result, and so are accepted."""
_OFF = {"local_mode", "enable_resource_isolation", "_enable_object_reconstruction"}
"""Options of `ray.init` that are accepted only if they are false."""
_TIMEOUT = number_rule("None or seconds, 0 or more")


def init(
    address: str | None = None,
    *,
    backend: Literal["embedded", "ray"] | None = None,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: float | None = None,
    object_spilling_directory: str | PathLike[str] | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    job_config: JobConfig | None = None,
    logging_config: LoggingConfig | None = None,
    starvation_seconds: float | None = None,
    starvation_share: float | None = None,
    ignore_reinit_error: bool = False,
    _memory: float | None = None,
    _system_config: Mapping[str, Any] | None = None,
    **others: object,
) -> Context:
    """Starts a runtime on this machine, or joins the one at `address`.

    That is a Ray cluster's "HOST:PORT" or "ray://HOST:PORT", or another program's
    `Context.address`. "auto" is this user's running `headway serve`, or else a Ray cluster.
    "local" starts a runtime, as no address does.

    Optional: the first task starts one with the machine's usable cores and visible GPUs.
    """
    for name, value in others.items():
        if not (name in _NO_EFFECT or value is None or (name in _OFF and not value)):
            raise InvalidRequest(f"init has no option {name}", name)
    check_options({"address": address, "backend": backend})
    address = None if address == "local" else address
    if job_config is not None:
        _instance_rule(JobConfig).check("job_config", job_config)
        namespace = job_config.ray_namespace if namespace is None else namespace
        runtime_env = job_config.runtime_env if runtime_env is None else runtime_env
    if logging_config is not None:
        _instance_rule(LoggingConfig).check("logging_config", logging_config)
    program = ProgramOptions(**check_options({"namespace": namespace, "runtime_env": runtime_env}))
    settings = check_options(
        {
            "num_cpus": num_cpus,
            "num_gpus": num_gpus,
            "resources": resources,
            "labels": labels,
            "_memory": _memory,
            "object_store_memory": object_store_memory,
            "object_spilling_directory": object_spilling_directory,
            "starvation_seconds": starvation_seconds,
            "starvation_share": starvation_share,
            "_system_config": _system_config,
        }
    )

    def connect() -> RuntimeBackend:
        if logging_config:
            logging_config._apply()
        return _connect(address, backend, RuntimeOptions(**settings), program)

    return session.begin(connect, ignore_reinit_error=ignore_reinit_error)


session.set_auto_init(partial(init, ignore_reinit_error=True))


def _instance_rule(kind: type) -> Rule:
    return Rule(is_a(kind), f"a {kind.__name__} of Headway's", is_a(kind))


def _connect(
    address: str | None, backend: str | None, options: RuntimeOptions, program: ProgramOptions
) -> RuntimeBackend:
    """Chooses the backend. Each is imported only when chosen, to keep `import headway` fast."""
    from headway.runtime.embedded import start as embedded

    if address == "auto" and backend != "ray":
        address = embedded.announced() or address
    is_path = address is not None and address.startswith("/")
    if backend == ("ray" if is_path else "embedded") and address:
        raise InvalidRequest(f"no {backend} runtime is at the address {address!r}", "address")
    if address is None and backend != "ray":
        return embedded.start(options, program)
    if address and is_path:
        return embedded.attach(address, options, program)

    from headway.runtime.ray import start as ray

    return ray.attach(address, options, program) if address else ray.start(options, program)


def remote(target: Any = None, /, **options: Any) -> Any:
    """Makes a function a task, or a class an actor. Use it bare, or with options."""
    if target is None:
        return partial(remote, **options)
    if isinstance(target, type):
        return ActorClass(target, options)
    if not callable(target) or isinstance(target, RemoteFunction | ActorClass):
        raise TypeError(f"@remote goes once on a function or a class; got {target!r:.60}")
    return RemoteFunction(target, options)


def put(value: object) -> ObjectRef:
    """Stores a value once, for many tasks to read. Later changes to `value` do not reach it."""
    if isinstance(value, ObjectRef):
        raise TypeError("put takes a value, and this is a ref already; to nest it, put [ref]")
    return current_backend().put(value)


def get(object_refs: ObjectRef | Sequence[ObjectRef], *, timeout: float | None = None) -> Any:
    """The value of a ref, or a list of the values of several. Arrays come read-only.

    Raises a ref's error as soon as there is one, or `GetTimeoutError` after `timeout` seconds.
    """
    if timeout is not None:
        _TIMEOUT.check("timeout", timeout)
    if isinstance(object_refs, ObjectRef):
        return current_backend().get([object_refs], timeout)[0]
    _check_refs("get", object_refs, ObjectRef)
    return current_backend().get(object_refs, timeout)


def wait(
    object_refs: Sequence[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Returns up to `num_returns` refs that are ready and the rest, each in the given order.

    `fetch_local` is accepted for Ray's sake, and changes nothing.
    """
    if timeout is not None:
        _TIMEOUT.check("timeout", timeout)
    _check_refs("wait", object_refs, Waitable)
    if not object_refs:
        return [], []
    if len(set(map(id, object_refs))) < len(object_refs):
        raise InvalidRequest("wait takes each ref only once", "object_refs")
    if not (isinstance(num_returns, int) and 1 <= num_returns <= len(object_refs)):
        rule = f"be from 1 to {len(object_refs)}, the number of refs"
        raise refusal("num_returns", rule, num_returns)
    ready = cast(list[W], current_backend().wait(object_refs, num_returns, timeout))
    chosen = set(map(id, ready))  # a process has one ref for each object, and `id` is quicker
    return ready, [ref for ref in object_refs if id(ref) not in chosen]


def cancel(ref: Waitable, *, force: bool = False, recursive: bool = True) -> None:
    """Drops work that has not started. Its ref then raises `TaskCancelledError`.

    A running task gets a `KeyboardInterrupt`, or with `force` is killed. A running async method is
    cancelled, and a sync one or a batch finishes. With `recursive`, the tasks and calls that a task
    or a method has submitted are cancelled too.
    """
    if not isinstance(ref, Waitable):
        raise TypeError(f"cancel takes one ref; got {ref!r:.60}. To end an actor, use kill")
    current_backend().cancel(ref, force=force, recursive=recursive)


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    """Ends an actor's process at once. Its unfinished calls raise `RayActorError`."""
    if not isinstance(actor, ActorHandle):
        raise InvalidType(
            f"kill takes an actor's handle; got {actor!r:.60}. For a task, use cancel"
        )
    current_backend().kill(actor._ref, no_restart=no_restart)


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Finds a living actor by its name, or raises `ValueError`."""
    check_option("name", name)
    check_options({"namespace": namespace})
    backend = current_backend()
    found = backend.find_actor(name, namespace)
    if found is None:
        where = "this program's namespace" if namespace is None else f"the namespace {namespace!r}"
        raise InvalidRequest(f"no actor is named {name!r} in {where}", "name")
    ref, interface = found
    id = int(ref.hex(), 16)
    return WeakActorHandle(backend.address, id, name, namespace or backend.namespace, interface)


def cluster_resources() -> dict[str, float]:
    return current_backend().resources()[0]


def available_resources() -> dict[str, float]:
    """The resources that are free now. A resource that is used up is omitted."""
    return current_backend().resources()[1]


def nodes() -> list[dict[str, Any]]:
    """Every node that has joined, as Ray describes them: `NodeID`, `Alive`, `Resources`, ..."""
    return current_backend().cluster.nodes()


def system_config() -> dict[str, Any]:
    """The settings that the cluster was started with. Those left at Ray's defaults are absent."""
    return current_backend().cluster.system_config()


def request_resources(
    num_cpus: int | None = None, bundles: Sequence[Mapping[str, float]] | None = None
) -> None:
    """Asks the autoscaler for a cluster that could fit this much, whether it is used or not.

    The request stands, even after this program has ended, until the next one replaces it.
    """
    if num_cpus is not None:
        int_rule("a whole number, 0 or more", 0).check("num_cpus", num_cpus)
    check_options({"bundles": bundles})
    wanted = Bundles({ResourceDemand.of(1, 0, {}): num_cpus or 0})
    current_backend().cluster.request(wanted + Bundles(map(ResourceDemand.named, bundles or ())))


def cluster_status() -> ClusterStatus:
    """What the nodes have and use, what is waiting for resources, and how the cluster has grown."""
    backend = current_backend()
    report = backend.cluster.report()
    usage: Usage = {}
    for node in report["nodes"]:
        for name, (used, total) in node["usage"].items():
            used_before, total_before = usage.get(name, (0, 0))
            usage[name] = round(used_before + used, 4), total_before + total
    return {
        "usage": usage,
        "nodes": report["nodes"],
        "pending_demand": [
            {"resources": shape.amounts(), "count": count}
            for shape, count in report["pending"].most_common()
        ],
        "resource_requests": [shape.amounts() for shape in report["requested"].elements()],
        "pending_placement_groups": backend.groups.pending(),
        "events": report["events"],
    }


def _check_refs(function: str, refs: object, kind: Any) -> None:
    if not isinstance(refs, list | tuple):
        raise InvalidType(f"{function} takes a list of refs; got {refs!r:.60}")
    # Once for each type, because `isinstance` of an abstract class is slow over 100,000 refs.
    for each in set(map(type, refs)):
        if not issubclass(each, kind):
            raise TypeError(f"{function} takes refs; got a value of type {each.__name__}")
