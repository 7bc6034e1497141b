"""Checks what the runtime believes of DLPack against torch, and the header that it ships."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from tensorkiln.base.dtypes import DTYPES
from tensorkiln.runtime.devices import dlpack


def test_the_structures_and_codes_are_as_declared():
    header = Path(torch.__file__).parent / "include/ATen/dlpack.h"
    nested = dict.fromkeys(("device_type", "device_id"), "device.")
    nested |= dict.fromkeys(("code", "bits", "lanes"), "dtype.")
    nested |= dict.fromkeys(("major", "minor"), "version.")
    claims = ["offsetof(DLManagedTensor, dl_tensor) == 0"]
    for structure in (dlpack.DLTensor, dlpack.DLManagedTensorVersioned):
        own = structure.__name__
        claims.append(f"sizeof({own}) == {ctypes.sizeof(structure)}")
        for name, _ in structure._fields_:
            member, field = nested.get(name, "") + name, getattr(structure, name)
            claims.append(f"offsetof({own}, {member}) == {field.offset}")
            claims.append(f"sizeof({own}{{}}.{member}) == {field.size}")
    families = {"int": "Int", "uint": "UInt", "float": "Float", "bfloat": "Bfloat", "bool": "Bool"}
    for name, code in dlpack.TYPE_CODES.items():
        claims.append(f"kDL{families.get(name.rstrip('0123456789'), name.capitalize())} == {code}")
    for each in dlpack.DLDeviceType:
        first, _, rest = each.name.partition("_")
        claims.append(f"kDL{first}{rest.capitalize()} == {each.value}")
    source = "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["g++", "-fsyntax-only", "-include", header, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("name", dlpack.TYPE_CODES)
def test_torch_takes_our_capsules_and_we_take_its(name):
    dtype, bits = DTYPES[name], torch.arange(48, dtype=torch.uint8).reshape(2, 24)
    theirs = bits.view(getattr(torch, name))
    borrowed = dlpack.BorrowedTensor("x", theirs)
    assert (borrowed.dtype, borrowed.shape, borrowed.is_dense) == (dtype, theirs.shape, True)
    assert not dlpack.BorrowedTensor("x", theirs.T).is_dense
    for version in (None, (1, 0)):
        where = borrowed.address, borrowed.shape, dtype, (1, 0)
        back = torch.from_dlpack(dlpack.capsule_of(borrowed, *where, version))
        assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.data_ptr())
        assert torch.equal(back.view(torch.uint8), bits)
