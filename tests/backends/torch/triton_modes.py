"""Two ways to launch Triton kernels with no GPU: interpret them, or only compile them.

TRITON_INTERPRET would fix the choice for a whole process, at the time that Triton is imported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import interpreter, jit


@contextmanager
def interpreted() -> Iterator[None]:
    function = cache(interpreter.InterpretedFunction)

    def launch(kernel, *args, **kwargs):
        # Triton's own helpers, such as tl.sum, reach its builtins by another module.
        scope = interpreter._patch_lang(tl.sum.fn)
        try:
            with np.errstate(all="ignore"):  # A GPU does not warn of infinities either.
                function(kernel.fn).run(*args, **kwargs)
        finally:
            scope.restore()

    def call(kernel, *args, **kwargs):
        return function(kernel.fn).rewrite()(*args, **kwargs)

    with patch.multiple(jit.JITFunction, run=launch, __call__=call):
        yield


@contextmanager
def compiled_for(capability: int) -> Iterator[set[CompiledKernel]]:
    """Collects what each launch compiles to, and runs nothing."""
    kernels = set()
    run = jit.JITFunction.run
    driver = SimpleNamespace(
        # Triton caches kernels by device, so this one has a name that no real one has.
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def launch(kernel, *args, warmup, **kwargs):
        kernels.add(run(kernel, *args, warmup=True, **kwargs))

    with (
        patch.object(jit, "driver", SimpleNamespace(active=driver)),
        patch.object(jit.JITFunction, "run", launch),
    ):
        yield kernels
