"""Compiles what the runtime believes of DLPack against the header that torch ships."""

import ctypes
import subprocess
from pathlib import Path

import torch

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
