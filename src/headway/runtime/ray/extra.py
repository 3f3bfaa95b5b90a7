"""Ray is an optional dependency."""

from importlib.util import find_spec

from headway.exceptions import RaySystemError


def require_ray() -> None:
    if find_spec("ray") is None:
        raise RaySystemError("clusters need the extra `ray`: pip install 'headway[ray]'")
