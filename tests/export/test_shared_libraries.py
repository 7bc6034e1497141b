"""A package that calls shared libraries takes them along, to an export and to the emulator."""

import shutil
from dataclasses import replace

import pytest

import tensorkiln as tk
from tensorkiln.base.errors import PackageError
from tensorkiln.export.c_library import export_package
from tensorkiln.export.emulated import EmulatedExecutable
from tensorkiln.export.qemu import qemu_command
from tensorkiln.export.toolchain import system_compiler
from tensorkiln.runtime.manifest import SharedLibrary
from tensorkiln.runtime.model import package_of
from tensorkiln.runtime.shared_libraries import SEARCH_PATH
from tests.export.c_api import run_example
from tests.support.models import Fed, random, single_node
from tests.support.tools import CORTEX_A72, needs_arm, needs_extra

pytestmark = needs_arm

MODEL, FEEDS = single_node("Neg", Fed(random(1)))
SOURCES = {
    "base.c": "float base(void) { return 40; }",
    "shim.c": "float base(void); float shim(void) { return base() + 2; }",
    "code.c": """
        float shim(void);
        void *tk_pool_create(long threads) { return "pool"; }
        void tk_pool_destroy(void *pool) {}
        long tk_run(long *context, float **frame) { *frame[2] = shim(); return 0; }
    """,
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Its code calls a shim that travels with it, and the shim calls an installed library."""
    installed, compiler = tmp_path / "installed", system_compiler("aarch64")
    installed.mkdir()
    for name, text in SOURCES.items():
        (installed / name).write_text(text)
    for soname, sources in [
        ("libbase.so.1", ["base.c"]),
        ("libshim.so", ["shim.c", "libbase.so.1"]),
    ]:
        compiler.run(installed, "-shared", "-fPIC", *sources, f"-Wl,-soname,{soname}", "-o", soname)
    compiler.run(installed, "-fPIC", "-c", "code.c")
    monkeypatch.setenv(SEARCH_PATH, str(installed))

    plain = package_of(tk.compile(MODEL, CORTEX_A72))
    libraries = (
        SharedLibrary("libm.so.6"),
        SharedLibrary("libbase.so.1", "Install base."),
        SharedLibrary("libshim.so", content=(installed / "libshim.so").read_bytes()),
    )
    manifest = replace(plain.manifest, libraries=libraries)
    return replace(plain, manifest=manifest, objects=((installed / "code.o").read_bytes(),))


@pytest.mark.parametrize(
    "linker", ["system", pytest.param("zig", marks=needs_extra("export", "ziglang"))]
)
def test_an_export_needs_nothing_outside_its_folder(package, tmp_path, monkeypatch, linker):
    emulator = qemu_command(["neon"])
    if linker == "zig":
        monkeypatch.setenv("PATH", str(tmp_path))
    exported = export_package(package, tmp_path / "out", "net")
    assert [path.name for path in exported.dependencies] == ["libbase.so.1", "libshim.so"]
    shutil.rmtree(tmp_path / "installed")
    (y,) = run_example([*emulator, exported.example], 1, FEEDS, [*FEEDS.values()], tmp_path)
    assert y.tolist() == [42]


def test_the_emulator_loads_them(package):
    assert EmulatedExecutable(package, 1).run(FEEDS)[0].tolist() == [42]


def test_a_missing_library_and_a_taken_name_are_errors(package, tmp_path):
    with pytest.raises(tk.TensorkilnError, match="another --name"):
        export_package(package, tmp_path / "out", "shim")
    shutil.rmtree(tmp_path / "installed")
    with pytest.raises(PackageError, match="Install base"):
        export_package(package, tmp_path / "out", "net")
    with pytest.raises(PackageError, match="Install base"):
        EmulatedExecutable(package, 1)
    assert not (tmp_path / "out").exists()
