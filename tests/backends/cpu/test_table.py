"""Tables that stay on disk, whatever happens to their files."""

import os

import numpy as np
import pytest

from headway.backends.cpu import _kernels
from headway.backends.cpu.table import Table
from headway.checkpoints.gguf.header import read_header
from headway.checkpoints.quantised import SUPPORTED
from headway.checkpoints.tensors import StoredTensor
from headway.exceptions import CheckpointError

VALUES = np.arange(10 * 6, dtype=np.float32).reshape(10, 6)
IDS = np.array([9, 0, 3, 4, 3, 7, 6], np.int32)


@pytest.fixture
def table(tmp_path):
    """Of three parts: the first and the last in one file, out of order, and one in another."""
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(b"header" + VALUES[7:].tobytes() + VALUES[:4].tobytes())
    second.write_bytes(VALUES[4:7].tobytes())
    os.utime(second, (0, 0))  # a write within the clock's tick would leave the time as it is
    parts = [(first, 6 + 3 * 24, 4), (second, 0, 3), (first, 6, 3)]
    return Table([StoredTensor(path, at, n * 24, "F32", (n, 6)) for path, at, n in parts])


def test_files_that_are_deleted_or_replaced_keep_their_rows(table, tmp_path):
    (tmp_path / "first").unlink()
    (tmp_path / "new").write_bytes(bytes(72))
    (tmp_path / "new").replace(tmp_path / "second")
    np.testing.assert_array_equal(table.rows(IDS), VALUES[IDS])


@pytest.mark.parametrize("size", [0, 72])
def test_a_file_that_is_overwritten_in_place_is_refused(table, tmp_path, size):
    (tmp_path / "second").write_bytes(bytes(size))
    with pytest.raises(CheckpointError, match="second was overwritten"):
        table.rows(IDS)


def test_rows_of_each_stored_type_equal_the_whole_tensors(request):
    tensors = read_header(request.config.rootpath / "tests/checkpoints/gguf/sample.gguf").tensors
    matrices = {x.dtype: x for x in tensors.values() if x.shape[1:] and x.dtype in SUPPORTED}
    assert {"Q4_K", "Q6_K", "Q8_0"} <= matrices.keys()
    for tensor in matrices.values():
        ids = IDS % tensor.shape[0]
        np.testing.assert_array_equal(Table([tensor]).rows(ids), tensor.read_floats()[ids])


def test_wrong_arguments_are_refused():
    out, files, offsets = np.empty((2, 8), np.uint8), np.int32([-1, -1]), np.int64([0, 8])
    with pytest.raises(ValueError, match="offsets must have size 2"):
        _kernels.read_rows(out, files, offsets[:1])
    with pytest.raises(OSError, match="Bad file descriptor"):
        _kernels.read_rows(out, files, offsets)
