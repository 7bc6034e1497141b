import json
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tensorkiln.base import stretches
from tensorkiln.base.errors import PackageError
from tensorkiln.runtime import package_file
from tensorkiln.runtime.abi import ALIGNMENT
from tensorkiln.runtime.manifest_json import decode_manifest, encode_manifest
from tensorkiln.runtime.memory import weight_memory
from tensorkiln.runtime.model import Model
from tensorkiln.runtime.package_file import is_package, read_package, write_package
from tests.runtime.handwritten import MANIFEST, TABLE, feeds, handwritten_package


@pytest.fixture
def path(tmp_path):
    write_package(handwritten_package(), tmp_path / "model.tkm")
    return tmp_path / "model.tkm"


@pytest.mark.parametrize("table", [TABLE, TABLE[:0]], ids=["weights", "no weights"])
def test_a_package_comes_back_whole(path, table):
    odd_name = replace(MANIFEST.inputs[0], name='/层 "0":0\n')
    package = handwritten_package(table, inputs=(odd_name, *MANIFEST.inputs[1:]))
    write_package(package, path)
    loaded = read_package(path)
    assert (loaded.manifest, loaded.objects) == (package.manifest, package.objects)
    assert loaded.weights.tobytes() == table.tobytes()


def test_weights_are_mapped_and_aligned(path):
    weights = read_package(path).weights
    assert not weights.flags.owndata and not weights.flags.writeable
    assert weights.ctypes.data % ALIGNMENT == 0


def test_saving_over_a_mapped_file_is_safe(path):
    model = Model(read_package(path))
    model.save(path)
    Model(handwritten_package(-TABLE)).save(path)
    assert model.run(feeds())[1] == 30
    assert Model(read_package(path)).run(feeds())[1] == -30


def test_a_change_or_a_cut_anywhere_is_noticed(path):
    content = path.read_bytes()
    for position in [*range(64), *range(64, len(content), 61), len(content) - 1]:
        changed = np.frombuffer(content, np.uint8).copy()
        changed[position] ^= 1
        for damaged in (changed.tobytes(), content[:position]):
            path.write_bytes(damaged)
            with pytest.raises(PackageError):
                read_package(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:20], "ends inside its header"),
        (lambda content: content + b"\0", "its header says"),
        (lambda content: content[:-1] + b"\xff", "weights do not match"),
        (lambda content: content[:8] + b"\3" + content[9:], "format version 3.*Upgrade"),
        (lambda content: b"PK\3\4" + content, "not a Tensorkiln package"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damage_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(PackageError, match=message):
        read_package(path)


def test_weights_that_are_read_in_several_stretches_have_one_checksum(path, monkeypatch):
    monkeypatch.setattr(stretches, "_STRETCH_BYTES", 4)
    assert read_package(path).weights.tobytes() == TABLE.tobytes()
    content = bytearray(path.read_bytes())
    content[-TABLE.nbytes] ^= 1
    path.write_bytes(content)
    with pytest.raises(PackageError, match="weights do not match"):
        read_package(path)


def test_code_that_runs_into_the_weights_is_refused_despite_a_good_checksum(path):
    content = bytearray(path.read_bytes())
    first_size = package_file._HEADER_BYTES
    content[first_size : first_size + 8] = len(content).to_bytes(8, "little")
    content[12:16] = zlib.crc32(content[16 : -TABLE.nbytes]).to_bytes(4, "little")
    path.write_bytes(content)
    with pytest.raises(PackageError, match="weights are misplaced"):
        read_package(path)


def test_missing_files_and_folders_are_package_errors(tmp_path):
    with pytest.raises(PackageError, match=r"Cannot read.*No such file"):
        read_package(tmp_path / "absent.tkm")
    with pytest.raises(PackageError, match=r"Cannot write.*No such file"):
        write_package(handwritten_package(), tmp_path / "absent" / "model.tkm")


def test_a_package_is_recognised_under_any_name(path):
    assert is_package(path.rename(path.with_suffix(".bin")))
    path.with_suffix(".onnx").write_bytes(b"\x08\x09")
    assert not is_package(path.with_suffix(".onnx"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.pop("slots"), "missing required field `slots`"),
        (lambda fields: fields.update(colour=1), "unknown field 'colour'"),
        (lambda fields: fields.update(slots=True), r"Expected `int`, got `bool` - at `\$.slots`"),
        (lambda fields: fields.update(slots=0), "slot of their own"),
        (
            lambda fields: fields["inputs"][0].update(shape=[-1]),
            r">= 0 - at `\$.inputs\[0\].shape\[0\]`",
        ),
        (lambda fields: fields["inputs"][0].update(dtype="float7"), "unknown element type"),
        (lambda fields: fields["inputs"][0].update(name="b"), "share a name"),
        (lambda fields: fields["outputs"][1].update(shape=["m"]), "neither a slot"),
        (lambda fields: fields["failures"][0].update(message=[4]), "detail that does not exist"),
    ],
)
def test_a_manifest_is_read_strictly(edit, message):
    fields = json.loads(encode_manifest(MANIFEST))
    edit(fields)
    with pytest.raises(ValueError, match=message):
        decode_manifest(json.dumps(fields).encode())


def test_only_tables_are_mapped_and_the_rest_asks_for_huge_pages(path):
    weights, span = np.arange(3 << 18, dtype=np.int32), ((1 << 20) + 64, 1 << 20)
    write_package(handwritten_package(weights, table_bytes=span[1], table_spans=(span,)), path)
    loaded = read_package(path).weights
    path.write_bytes(b"")
    assert loaded.tobytes() == weights.tobytes() and loaded.ctypes.data % ALIGNMENT == 0

    def memory_at(array, offset):
        """The inode that is mapped there, and whether huge pages are asked for."""
        pattern = r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*?^VmFlags:(.*?)$"
        mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
        for low, end, inode, flags in mappings:
            if int(low, 16) <= array.ctypes.data + offset < int(end, 16):
                return int(inode), "hg" in flags.split()
        raise AssertionError("nothing is mapped there")

    as_compiled = memory_at(weight_memory(1 << 20), 0)
    assert memory_at(loaded, 0) == memory_at(loaded, loaded.size - 1) == as_compiled
    assert memory_at(loaded, 3 << 19)[0] != 0


@pytest.mark.parametrize("spans", [((0, 1 << 20),), ((8, 4), (4, 4))])
def test_tables_outside_the_weights_or_out_of_order_are_damage(path, spans):
    write_package(handwritten_package(table_bytes=8, table_spans=spans), path)
    with pytest.raises(PackageError, match="tables are misplaced"):
        read_package(path)
