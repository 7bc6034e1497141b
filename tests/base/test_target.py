import dataclasses
import json
import subprocess

import pytest

from tensorkiln.base import host
from tensorkiln.base.errors import TargetError
from tensorkiln.base.target import Target

X86 = "llvm -mtriple=x86_64-linux-gnu"
ARM = "llvm -mtriple=aarch64-linux-gnu"


def test_the_default_is_this_machine():
    target = Target()
    assert (str(target), target.kind, target.num_cores) == ("llvm", "llvm", None)
    assert target.cores == host.usable_cores()
    assert target.cpu.architecture == host.architecture()
    assert set(target.cpu.features) <= host.cpu_features()
    assert Target("llvm -mcpu=native").cpu == target.cpu


@pytest.mark.parametrize(
    "spelling",
    [
        f"{X86} -num-cores=4 -mcpu=haswell -mattr=-fma,-bmi",
        "  llvm --mcpu haswell -mattr=-fma, -bmi -num-cores 4 -mtriple='x86_64-linux-gnu'",
        '{"kind": "llvm", "mcpu": "haswell", "mattr": ["-fma", "-bmi"], "num-cores": 4,'
        ' "mtriple": "x86_64-linux-gnu", "libs": []}',
    ],
)
def test_spellings_share_a_canonical_form(spelling):
    target = Target(spelling)
    assert str(target) == (
        "llvm -mattr=-fma,-bmi -mcpu=haswell -mtriple=x86_64-linux-gnu -num-cores=4"
    )
    assert (target.num_cores, target.cores) == (4, 4)
    copies = {Target(str(target)), Target(target.to_json()), Target(target)}
    assert copies == {target}


def test_a_label_with_spaces_and_quotes_survives():
    target = Target({"kind": "llvm", "device": "Ann's board, rev 2"})
    assert Target(str(target)) == target != Target()


def test_a_target_cannot_change():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Target().cores = 7


def test_the_resolved_form_needs_no_probe(monkeypatch):
    target = Target(f"{ARM} -mcpu=neoverse-n1")
    text = json.dumps(target.to_resolved_json())
    monkeypatch.delattr(subprocess, "run")
    monkeypatch.delattr(host, "usable_cores")
    monkeypatch.delattr("tensorkiln.base.target.resolve_cpu")
    assert Target.from_resolved_json(json.loads(text)) == target


@pytest.mark.parametrize(
    ("description", "vector_unit", "present", "absent"),
    [
        (X86, (16, 16, False), [], ["sse3"]),
        (f"{X86} -mcpu=haswell", (32, 16, True), ["avx2", "bmi2"], ["avx512f"]),
        (f"{X86} -mcpu=cascadelake", (64, 32, True), ["avx512vnni"], ["avx512bf16"]),
        (f"{X86} -mcpu=cascadelake -mattr=-avx512f", (32, 16, True), ["avx2"], ["avx512vnni"]),
        (f"{X86} -mattr=+avx2", (32, 16, False), ["avx", "sse4.2"], ["fma"]),
        (f"{ARM} -mcpu=cortex-a72", (16, 32, True), ["neon"], ["dotprod"]),
        (f"{ARM} -mcpu=neoverse-n1", (16, 32, True), ["dotprod", "lse"], ["i8mm"]),
    ],
)
def test_named_processors(description, vector_unit, present, absent):
    cpu = Target(description).cpu
    assert (cpu.vector_bytes, cpu.vector_registers, cpu.has_fma) == vector_unit
    assert set(cpu.features) & {*present, *absent} == set(present)


@pytest.mark.skipif(host.architecture() != "x86_64", reason="removes an x86 feature")
def test_a_feature_is_removed_from_this_machine_with_all_that_needs_it():
    whole, reduced = Target().cpu, Target("llvm -mattr=-avx512f").cpu
    assert reduced.features == tuple(f for f in whole.features if not f.startswith("avx512"))
    assert reduced.vector_bytes == min(whole.vector_bytes, 32)
    assert (reduced.name, reduced.l2_bytes) == (whole.name, whole.l2_bytes)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("", "empty"),
        (None, "not NoneType"),
        ("metal", "'metal' is not offered"),
        ("cuda -arch=hopper", "a name like sm_90"),
        ("opencl -num-cores=2", "no option 'num-cores'"),
        ("opencl -max-threads-per-block=7", "from 32 to 1024"),
        ("llvm haswell", "Expected a target option"),
        ("llvm -cpu=haswell", "Did you mean 'mcpu'"),
        ("llvm -mcpu", "takes a name"),
        ("llvm -mcpu='haswell", "no closing quotation"),
        ("llvm -device=a -device=b", "twice"),
        ("llvm -num-cores=0", "from 1 to"),
        ("llvm -num-cores=two", "whole number"),
        ({"kind": "llvm", "num-cores": True}, "whole number"),
        ("llvm -mattr=avx2", r"such as \+avx2"),
        ("llvm -mattr=+avx2, -num-cores=2", "list of names"),
        ("llvm -mtriple=riscv64-linux-gnu", "not offered"),
        ('{"kind": "llvm"', "not valid JSON"),
        ('{"mcpu": "haswell"}', "needs a kind"),
        (f"{X86} -mcpu=haswel", "Did you mean 'haswell'"),
        (f"{X86} -mcpu=help", "no x86_64 CPU named 'help'"),
        (f"{X86} -mcpu=cortex-a72", "use -mtriple=aarch64-linux-gnu"),
        (f"{X86} -mcpu=i486", "cannot generate x86_64 code"),
        (f"{X86} -mattr=+avx512", "Did you mean 'avx512f'"),
        (f"{ARM} -mattr=-neon", "needs the feature neon"),
    ],
)
def test_refusals(description, message):
    with pytest.raises(TargetError, match=message):
        Target(description)
