"""What an exported library does for its callers."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.base import cpu, host
from tensorkiln.export.c_library import export_package
from tensorkiln.export.toolchain import system_compiler
from tensorkiln.runtime.model import package_of
from tests.export.c_api import (
    BAD_ARGUMENT,
    BAD_INPUT,
    UNSUPPORTED_CPU,
    CError,
    CLibrary,
    Tensor,
)
from tests.export.models import LOOKUP, lookup_feeds
from tests.support.models import assert_matches, make_model, node, random, reference
from tests.support.tools import needs_c_compiler

pytestmark = needs_c_compiler


def exported(model, folder, name, target="llvm"):
    return CLibrary(
        export_package(package_of(tk.compile(model, target)), folder, name).library, name
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exported")


@pytest.fixture(scope="module")
def lookup(folder):
    return exported(LOOKUP, folder, "lookup")


@pytest.fixture
def instance(lookup):
    yield (instance := lookup.create())
    lookup.call("destroy", instance)


def test_it_describes_its_inputs_and_outputs(lookup):
    described = [
        (x.name, x.dtype, x.element_bytes, x.shape[: x.rank], x.size_names[0])
        for x in lookup.describe("inputs") + lookup.describe("outputs")
    ]
    assert described == [
        (b"x", b"float32", 4, [-1, 3], b"n"),
        (b"index", b"int64", 8, [-1], b"n"),
        (b"y", b"float32", 4, [-1, 3], b"n"),
        (b"places", b"int64", 8, [2, -1], None),
    ]


def test_shapes_change_from_run_to_run(lookup, instance):
    for length in (4, 0, 5000, 1):
        feeds = lookup_feeds(length)
        assert_matches(lookup.compute(instance, feeds), reference(LOOKUP, feeds))


def test_a_fast_model_gives_the_same_bits_in_each_version_of_its_kernel(folder):
    constants, target = {"w": random(256, 128)}, "llvm -precision=fast"
    nodes, shapes = [node("MatMul", "x w", "y")], {"x": ("n", 256)}
    model = make_model(nodes, {"x": random(1, 256)}, "y", constants, shapes)
    library, in_python = exported(model, folder, "fast", target), tk.compile(model, target)
    instance = library.create()
    for feeds in ({"x": random(1, 256)}, {"x": random(20, 256)}):
        assert_matches(library.compute(instance, feeds), in_python.run(feeds), tolerance=0)
    library.call("destroy", instance)


def test_an_empty_input_needs_no_data(lookup, instance):
    empty = [Tensor.of(array, data=None) for array in lookup_feeds(0).values()]
    assert [output.copy().shape for output in lookup.run(instance, empty)] == [(0, 3), (2, 0)]


@pytest.mark.parametrize(
    "change",
    [
        {"x": random(4, 2)},
        {"x": random(4)},
        {"x": random(4, 3, dtype=np.float64)},
        {"index": np.arange(3)},
        {"index": np.array([0, 1, 5, 2])},
    ],
)
def test_bad_input_gets_the_message_that_python_gives(lookup, instance, change):
    good = lookup_feeds(4)
    with pytest.raises(tk.TensorkilnError) as in_python:
        tk.Model(package_of(tk.compile(LOOKUP))).run(good | change)
    with pytest.raises(CError) as in_c:
        lookup.compute(instance, good | change)
    assert in_c.value.args == (BAD_INPUT, str(in_python.value))
    assert_matches(lookup.compute(instance, good), reference(LOOKUP, good))


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"shape": (-1, 3)}, BAD_INPUT, "impossible shape [-1, 3]"),
        ({"shape": (1 << 62, 3)}, BAD_INPUT, "impossible shape"),
        ({"data": None}, BAD_ARGUMENT, "NULL for its data"),
        ({"data": 4097}, BAD_ARGUMENT, "not aligned to 4 bytes"),
        ({"dtype": None}, BAD_ARGUMENT, "NULL for its dtype"),
    ],
)
def test_tensors_that_only_c_can_give_are_refused(lookup, instance, change, status, message):
    x, index = lookup_feeds(4).values()
    with pytest.raises(CError) as failure:
        lookup.run(instance, [Tensor.of(x, **change), Tensor.of(index)])
    assert failure.value.args[0] == status
    assert message in failure.value.args[1]


def test_wrong_arguments_are_refused(lookup, instance):
    tensors = [Tensor.of(array) for array in lookup_feeds(1).values()]
    for mistake, message in [
        (lambda: lookup.run(instance, tensors[:1]), "2 input.* not 1"),
        (lambda: lookup.run(None, tensors), "NULL"),
        (lambda: lookup.create(-1), "threads"),
        (lambda: lookup.checked("create", 1, None), "NULL"),
    ]:
        with pytest.raises(CError, match=message) as failure:
            mistake()
        assert failure.value.args[0] == BAD_ARGUMENT
    lookup.call("destroy", None)


def test_instances_run_at_once_and_each_thread_has_its_own_error(lookup):
    def work(length):
        instance, feeds = lookup.create(2), lookup_feeds(length)
        expected = reference(LOOKUP, feeds)
        for _ in range(20):
            assert_matches(lookup.compute(instance, feeds), expected)
        lookup.call("destroy", instance)
        return lookup.call("last_error", result=ctypes.c_char_p)

    with pytest.raises(CError, match="thread"):
        lookup.create(-1)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, (900, 3000, 7000))) == [b""] * 3


def test_outputs_may_be_the_next_inputs_whatever_their_names(folder):
    """As a decoder's cache is. One output keeps its shape, and one grows."""
    first, second, size = '*/ "a"\\n %s %n ??/ \n é 名', "nul\0 $name ${x}", 'n"; %d'
    nodes = [
        node("Transpose", [first], ["turned\\"]),
        node("Concat", [second, second], ["doubled"], axis=0),
    ]
    feeds = {first: random(40, 40), second: random(3)}
    model = make_model(nodes, feeds, ["turned\\", "doubled"], shapes={second: (size,)})
    library = exported(model, folder, "state")
    instance, tensors = library.create(), [*map(Tensor.of, feeds.values())]
    for _ in range(5):
        tensors, expected = library.run(instance, tensors), reference(model, feeds)
        assert_matches([tensor.copy() for tensor in tensors], expected)
        feeds = dict(zip(feeds, expected, strict=True))

    inputs = library.describe("inputs")
    assert [x.name.decode() for x in inputs] == [first, second.replace("\0", "\\x00")]
    assert inputs[1].size_names[0].decode() == size
    with pytest.raises(CError) as failure:
        library.compute(instance, feeds | {first: random(2)})
    assert first in failure.value.args[1]
    library.call("destroy", instance)


def test_two_models_link_into_one_program(lookup, folder):
    """The other has no inputs, and draws numbers that differ between instances."""
    exported(make_model([node("RandomUniform", [], "y", shape=[2])], {}), folder, "noise")
    (folder / "both.c").write_text("""
        #include <stdio.h>
        #include "lookup.h"
        #include "noise.h"
        int main(void) {
            lookup_model *table; noise_model *a, *b;
            float x[3] = {0}; int64_t index[1] = {2}, shape[2] = {1, 3};
            tkm_tensor in[2] = {{"float32", 2, shape, x}, {"int64", 1, shape, index}}, out[4];
            if (lookup_create(0, &table) || noise_create(1, &a) || noise_create(1, &b)) return 1;
            if (noise_run(a, NULL, 0, out + 2, 1) || noise_run(b, NULL, 0, out + 3, 1)) return 2;
            if (lookup_run(table, in, 2, out, 2)) return 3;
            printf("%.9g %.9g %.9g", *(const float *)out[0].data, *(const float *)out[2].data,
                   *(const float *)out[3].data);
            noise_destroy(a); noise_destroy(b); lookup_destroy(table);
            return 0;
        }
    """)
    strict = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
    link = ("-L.", "-llookup", "-lnoise", "-Wl,-rpath,$ORIGIN")
    compiler = system_compiler(host.architecture())
    compiler.run(folder, *strict, "both.c", *link, "-o", "both")
    compiler.run(folder, *strict, "lookup_example.c", *link, "-o", "rebuilt")
    row, *draws = map(np.float32, subprocess.check_output(folder / "both").split())
    assert row == random(5, 3, seed=1)[2, 0]
    assert 0 <= min(draws) < max(draws) < 1
    for symbol in ("tk_run", "tk_main", "tk_weights", "noise_run"):
        assert not hasattr(ctypes.CDLL(str(folder / "liblookup.so")), symbol)


def test_it_finds_the_cpu_features_that_llvm_finds(folder):
    every = cpu._ARCHITECTURES[host.architecture()].features
    package = package_of(tk.compile(LOOKUP))
    greedy = replace(package, manifest=replace(package.manifest, cpu_features=every))
    library, missing = CLibrary(export_package(greedy, folder, "greedy").library, "greedy"), []
    try:
        library.call("destroy", library.create())
    except CError as error:
        assert error.args[0] == UNSUPPORTED_CPU
        missing = error.args[1].partition(": ")[2].partition(". Export")[0].split(", ")
    assert missing == [feature for feature in every if feature not in host.cpu_features()]
