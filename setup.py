"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/headway/backends/cpu/csrc")

kernels = Extension(
    "headway.backends.cpu._kernels",
    sources=sorted(map(str, SOURCES.rglob("*.c"))),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g1",
        "-Wall",
        "-pthread",
        "-fvisibility=hidden",
        "-fno-math-errno",
        "-fno-wrapv",  # Python's own flags turn it on, which slows loops and blinds UBSan
        "-ffp-contract=off",  # the compiler must not round one tile shape unlike another
        "-fno-schedule-insns",  # on Arm, GCC would load so far ahead that the tiles spill
        "-Wno-ignored-optimization-argument",  # Clang ignores the flag above, and would warn
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
)


class ParallelBuild(build_ext):
    """Each instruction set's build takes seconds, and setuptools compiles one file at a time."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_at_once(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda file: compile_files([file], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()


setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
