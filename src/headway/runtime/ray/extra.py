"""Ray is an optional dependency."""

from importlib.util import find_spec

from headway.exceptions import RaySystemError


def has_ray() -> bool:
    return find_spec("ray") is not None


def require_ray(*, as_client: bool = False) -> None:
    if not has_ray() or (as_client and find_spec("grpc") is None):
        raise RaySystemError("clusters need the extra `ray`: in a clone, pip install '.[ray]'")
