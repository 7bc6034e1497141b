import codecs
import json
import multiprocessing
import warnings

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.database.lines import append_lines
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime.model import package_of
from tests.support.models import assert_matches, onnx_runtime
from tests.tuning.models import RECORDS, WORKLOADS, dense, distinct, read, write


def chosen_by(model):
    return [call.chosen_by for call in package_of(model).manifest.calls]


def applied_trace(folder):
    compiled = compile_model(dense()[0], tk.Target("llvm"), database=Database.open(folder))
    ((_, request),) = compiled.launches
    return json.loads(request.trace)


def verdict(record, status, ratio, timestamp=1):
    times = {"run_secs": [ratio], "anchor_secs": 1, "timestamp": timestamp}
    return record | {"status": status} | times


def test_lines_have_the_documented_fields_and_no_weights(records):
    (workload,) = read(records, WORKLOADS)
    assert workload["version"] == 1
    assert len(json.dumps(workload)) < dense()[0].ByteSize() / 10
    for record in read(records):
        assert (record["version"], record["workload"]) == (1, workload["key"])
        assert record["target"] == {"kind": "llvm"}
        assert record["trace"] and min(record["run_secs"]) > 0


def test_the_fastest_standing_winner_is_applied(records):
    a, b, c, d = distinct(records, 4)
    entries = [
        verdict(a, "won", 0.9),
        verdict(b, "won", 0.8),
        verdict(c, "measured", 0.1),
        verdict(d, "lost", 0.7, timestamp=2),
        verdict(d, "won", 0.2),
    ]
    for order in (entries, entries[::-1]):
        write(records, order)
        assert applied_trace(records) == b["trace"]


def test_a_schedule_that_failed_later_is_not_applied(records):
    a, b = distinct(records, 2)
    failed = a | {"status": "failed", "run_secs": [], "timestamp": 2, "error": "crashed"}
    write(records, [verdict(a, "won", 0.5), verdict(b, "won", 0.9), failed])
    assert applied_trace(records) == b["trace"]


@pytest.mark.parametrize("other", ["llvm -num-cores=7", "llvm -device=rig", "llvm -mcpu=x86-64"])
def test_records_serve_only_their_own_target(records, other):
    assert chosen_by(tk.compile(dense()[0], database=records)) == ["record"]
    with pytest.warns(UserWarning, match="No kernel has a record"):
        assert chosen_by(tk.compile(dense()[0], other, database=records)) == ["estimate"]


def test_records_from_another_machines_default_target_are_not_applied(records):
    write(records, [x | {"machine": x["machine"] | {"cpu": "nocona"}} for x in read(records)])
    with pytest.warns(UserWarning, match="No kernel has a record"):
        assert chosen_by(tk.compile(dense()[0], database=records)) == ["estimate"]


def test_concatenated_files_with_marks_blank_lines_and_crlf_open_whole(records):
    count, trace = len(read(records)), applied_trace(records)
    for name in (RECORDS, WORKLOADS):
        lines = (records / name).read_bytes()
        edited = codecs.BOM_UTF8 + lines.replace(b"\n", b"\r\n \r\n")
        (records / name).write_bytes(edited + edited + lines.rstrip())
    with warnings.catch_warnings(action="error"):
        assert len(Database.open(records).records) == 3 * count
    assert applied_trace(records) == trace


@pytest.mark.parametrize(
    "spoil",
    [
        lambda record: json.dumps(record)[:-40],
        lambda record: "[1, 2]",
        lambda record: "[" * 100_000,
        lambda record: json.dumps(record | {"run_secs": [-1]}),
        lambda record: json.dumps(record | {"run_secs": "fast"}),
        lambda record: json.dumps({k: v for k, v in record.items() if k != "version"}),
    ],
)
def test_a_bad_line_is_skipped_with_its_place(records, spoil):
    lines = (records / RECORDS).read_text().splitlines()
    (records / RECORDS).write_text("\n".join([lines[0], "", spoil(read(records)[0]), *lines[1:]]))
    with pytest.warns(UserWarning, match=rf"Skipped .*{RECORDS}:3: "):
        assert len(Database.open(records).records) == len(lines)


def test_an_edited_workload_is_skipped(records):
    path = records / WORKLOADS
    path.write_text(path.read_text().replace("80", "81"))
    with pytest.warns(UserWarning, match="does not match its key"):
        assert not Database.open(records).workloads


@pytest.mark.parametrize("name", [RECORDS, WORKLOADS, "database_graph_plan.json"])
def test_a_newer_version_is_refused_by_name(tuned, name):
    append_lines(tuned / name, [b'{"version": 2, "everything": "else"}'])
    with pytest.raises(tk.TensorkilnError, match=rf"{name}:\d+ has format version 2.*Upgrade"):
        tk.compile(dense()[0], database=tuned)


def test_an_append_after_a_torn_line_loses_only_that_line(records):
    database = Database.open(records)
    with (records / RECORDS).open("ab") as file:
        file.write(b'{"version":1,"tar')
    database.add(database.records[:1], [])
    with pytest.warns(UserWarning, match="Skipped"):
        reopened = Database.open(records)
    assert (len(reopened.records), len(reopened.damage)) == (len(database.records), 1)


def test_two_writers_never_interleave(tmp_path):
    path, lines = tmp_path / "lines", [letter * 100_000 for letter in (b"a", b"b")]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(append_lines, [(path, [line] * 3) for line in lines] * 50, chunksize=1)
    assert sorted(path.read_bytes().splitlines()) == sorted(lines * 150)


def test_a_trace_that_does_not_replay_gives_way_to_the_default(records):
    (record,) = distinct(records, 1)
    write(records, [verdict(record, "won", 0.5) | {"trace": record["trace"][::-1]}])
    model, feeds = dense()
    with pytest.warns(UserWarning, match="does not build, so the default is used"):
        compiled = tk.compile(model, database=records)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


def test_records_serve_other_weights_of_the_same_shape(records):
    model, feeds = dense()
    for each in model.graph.initializer:
        each.raw_data = (-2 * np.frombuffer(each.raw_data, np.float32)).tobytes()
    compiled = tk.compile(model, database=records)
    assert chosen_by(compiled) == ["record"]
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


def test_a_missing_database_is_an_error(tmp_path):
    with pytest.raises(tk.TensorkilnError, match="no tuning database"):
        tk.compile(dense()[0], database=tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
