"""Packing a slab at a time gives the same bytes, and lets go of a mapped source."""

import re
from pathlib import Path

import numpy as np
import pytest

from tensorkiln.assemble.packing import pack_into
from tensorkiln.base.dtypes import INT32
from tensorkiln.base.snapshot import spilled
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor, compute, reduce
from tensorkiln.ops.movement import padded

X, ARRAY = Tensor("x", (2, 7, 5), INT32), np.arange(1, 71, dtype=np.int32).reshape(2, 7, 5)
TENSORS = {
    "itself": (X, ARRAY),
    "transposed": (compute("t", (5, 7, 2), lambda i: X[i[::-1]] * 2), ARRAY.T * 2),
    "cut": (compute("c", (2, 6, 5), lambda i: X[i]), ARRAY[:, :6]),
    "padded": (padded(X, (3, 0, 1), (2, 1, 0), 0), np.pad(ARRAY, [(3, 2), (0, 1), (1, 0)])),
    "summed": (
        reduce("s", (1, 7, 5), (2,), lambda i, k: X[k[0], i[1], i[2]]),
        ARRAY.sum(0, np.int32, keepdims=True),
    ),
}


@pytest.mark.parametrize("text", ["0,1,2", "2,0,1", "1,0,2,1:4", "2,1,0,2:2,1:3,2:2", "1,2,0,0:2"])
@pytest.mark.parametrize("slab_bytes", [1, 130])
@pytest.mark.parametrize("name", TENSORS)
def test_slabs_give_the_same_bytes(name, text, slab_bytes):
    (tensor, values), layout = TENSORS[name], Layout.parse(text)
    expected = layout.pack(values).tobytes()
    memory = np.full(len(expected), 255, np.uint8)
    pack_into(memory, tensor, {X: ARRAY}, layout, slab_bytes)
    assert memory.tobytes() == expected


def resident_file_bytes():
    status = Path("/proc/self/status").read_text()
    return sum(int(n) * 1024 for n in re.findall(r"Rss(?:File|Shmem):\s*(\d+)", status))


def test_a_mapped_source_is_not_left_resident():
    values = np.arange(1 << 23, dtype=np.int32).reshape(2048, -1)
    source, tensor = spilled(values), Tensor("x", values.shape, INT32)
    memory, before = np.zeros(values.nbytes, np.uint8), resident_file_bytes()
    pack_into(memory, tensor, {tensor: source}, Layout.plain(2))
    assert resident_file_bytes() - before < values.nbytes / 4
    np.testing.assert_array_equal(source, values)
    assert resident_file_bytes() - before > values.nbytes / 2


def test_a_mapping_of_the_callers_keeps_its_changes(tmp_path):
    np.zeros(1024, np.int32).tofile(tmp_path / "zeros")
    source, tensor = np.memmap(tmp_path / "zeros", np.int32, "c"), Tensor("x", (1024,), INT32)
    source[:] = 7
    pack_into(np.zeros(4096, np.uint8), tensor, {tensor: source}, Layout.plain(1))
    assert (source == 7).all()
