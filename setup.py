"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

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
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
