"""The shape of the package's imports, lazy and TYPE_CHECKING ones included."""

import re
import subprocess
import sys
from pathlib import Path

import grimp

import headway

LARGEST_CYCLE = 3
SOURCE = Path(headway.__file__).parents[1]


def import_graph():
    """Also has the imports that `import_module` would hide."""
    graph = grimp.build_graph("headway", cache_dir=None)
    for path in SOURCE.glob("headway/**/*.py"):
        module = ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
        for name in re.findall(r'import_module\(\s*"(headway[\w.]*)"', path.read_text()):
            graph.add_import(importer=module, imported=name)
    return graph


def test_no_import_cycle_has_more_than_three_modules():
    graph, cycles = import_graph(), set()
    for module in graph.modules:
        cycle = graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
        cycles.add(tuple(sorted(cycle | {module})))
    assert [cycle for cycle in cycles if len(cycle) > LARGEST_CYCLE] == []


def test_importing_headway_loads_no_backend():
    code = "import headway, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = ("headway.runtime.embedded", "headway.runtime.ray", "headway.runtime.rpc", "asyncio")
    assert [name for name in loaded if name.startswith((*slow, "cloudpickle", "numpy"))] == []


def test_what_a_ray_worker_preloads_leaves_the_number_of_threads_open():
    code = "import headway.runtime.ray.client, sys; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
