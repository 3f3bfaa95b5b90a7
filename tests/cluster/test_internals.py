"""Ray's private API stays in one module, which is the one to read when Ray's bound is raised."""

import re
from pathlib import Path

import headway

PRIVATE = re.compile(
    r"\bray\.(_\w|core\b|experimental\b|cloudpickle\b|autoscaler\.(v2|_)|util\.client\b)"
    r"|from ray import .*\b_|__internal_|\._on_completed|_spill_on_unavailable"
    r"|ref\._on_ready|\bcore_worker\b"
)


def test_only_internals_uses_rays_private_api():
    package = Path(headway.__file__).parent
    users = [path for path in package.rglob("*.py") if PRIVATE.search(path.read_text())]
    # The first only names the head's resource, which the embedded runtime offers too.
    assert sorted(users) == [package / "runtime/cluster.py", package / "runtime/ray/internals.py"]
