"""Readies a replica's memory for serving, once its model has loaded."""

import ctypes
import gc
from contextlib import suppress


def settle_heap() -> None:
    gc.collect()
    gc.freeze()  # or a full collection would stall every stream to walk start-up's objects
    # Reading a large vocabulary frees tens of megabytes, which malloc would keep.
    with suppress(AttributeError):  # only glibc has the call
        ctypes.CDLL(None).malloc_trim(0)
