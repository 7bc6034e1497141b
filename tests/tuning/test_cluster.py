import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import tensorkiln as tk
from tensorkiln.tuning import cluster, devices
from tensorkiln.tuning.cluster_address import checked_address
from tensorkiln.tuning.trial import Timing, Trial
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import CORTEX_A72, needs, needs_emulator
from tests.tuning.farm import farm, kill, wait_for
from tests.tuning.models import dense, distinct, native_build, write
from tests.tuning.sabotage import plant

MODEL, FEEDS = dense()


def busy_workers(rig):
    return [address for address, tasks in rig.client.processing().items() if tasks]


@pytest.mark.gate
def test_commands_measure_on_two_workers_and_outlive_one(cli, tmp_path, monkeypatch):
    """One farm serves all of this, because starting one takes seconds."""
    onnx.save(MODEL, "model.onnx")
    with farm(tmp_path, ["board", "board"]) as rig:
        remote = ["--cluster", rig.address, "--device-key", "board"]
        refusal = cli("bench", "model.onnx", *remote[:3], "pi").refusal()
        assert "has the key 'pi'. Its keys are 'board'" in refusal
        too_large = ["--database", "db", "--target", "llvm -num-cores=1000"]
        assert "The worker tcp://" in cli("tune", "model.onnx", *too_large, *remote).refusal()

        with monkeypatch.context() as patch:
            patch.setattr(devices.LocalDevice, "run", lambda *_: pytest.fail("it ran here"))
            patch.setattr("tensorkiln.cli.timing.open_session", None)
            flags = ["--database", "db", "--trials", 3, "--search", "random", "--json"]
            assert cli("tune", "model.onnx", *flags, *remote).report()["trials"] == 3
            assert cli("run", "model.onnx", "--check", "--json", *remote).report()["check"][
                "passed"
            ]
            assert cli("bench", "model.onnx", "--json", *remote).report()["latency_ms"]["min"] > 0

        # A kernel that crashes takes no worker with it.
        (tmp_path / "db" / "database_graph_plan.json").unlink()
        write(tmp_path / "db", distinct(tmp_path / "db", 2))
        faults = iter(["crash"])
        plant(monkeypatch, lambda request: request.trace != "[]" and next(faults, None))
        counts = cli("validate", "--database", "db", "--json", *remote).report(1)["counts"]
        assert (counts["error"], counts["pass"]) == (1, 1)
        assert all(worker.poll() is None for worker in rig.workers)

        package = native_build(MODEL, "llvm").package
        trial = Trial((package,), FEEDS, 1, None, Timing(seconds=0.4), keep_outputs=True)
        with cluster.open_device(tk.Cluster(rig.address, "board")) as device:
            with ThreadPoolExecutor() as pool:
                running = pool.submit(device.run, [trial] * 4)
                wait_for(lambda: len(busy_workers(rig)) == 2)
                kill(rig.workers[0])
            assert len(running.result()) == 4
            for (result,) in running.result():
                assert_matches(result.outputs, onnx_runtime(MODEL, FEEDS))

            kill(rig.workers[1])
            monkeypatch.setattr(cluster, "RETURN_SECONDS", 0)
            with pytest.raises(tk.TensorkilnError, match="Every worker with the key"):
                device.run([trial])


@pytest.mark.full
def test_tuning_goes_on_when_a_worker_is_killed(tmp_path):
    with farm(tmp_path, ["board", "board"]) as rig, ThreadPoolExecutor() as pool:
        options = {"trials": 40, "cluster": tk.Cluster(rig.address, "board")}
        running = pool.submit(tk.tune, MODEL, tmp_path / "db", **options)
        file = tmp_path / "db" / "database_tuning_record.json"
        wait_for(lambda: file.exists() and file.stat().st_size and busy_workers(rig))
        kill(rig.workers[0])
        assert running.result()["trials"] == 40
    assert '"failed"' not in file.read_text()


def certificate(folder, name):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=farm"
    subprocess.run([*command.split(), "-keyout", key, "-out", cert], check=True)
    return cert, key


@pytest.mark.full
@needs_emulator
@needs(shutil.which("openssl"), "openssl: apt-get install openssl")
def test_mutual_tls_admits_only_the_farms_certificate(cli, tmp_path, monkeypatch):
    onnx.save(MODEL, "model.onnx")
    ours, other = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    with farm(tmp_path, ["board"], tls=ours) as rig:

        def bench(cert, key, *flags):
            files = ["--tls-ca-file", ours[0], "--tls-cert", cert, "--tls-key", key]
            remote = ["--cluster", rig.address, "--device-key", "board", *files]
            return cli("bench", "model.onnx", *remote, *flags)

        assert bench(*ours).status == 0
        assert "the target is aarch64" in bench(*ours, "--target", CORTEX_A72).refusal()
        monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
        assert "Cannot reach the scheduler" in bench(*other).refusal()


def test_an_unreachable_scheduler_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(tk.TensorkilnError, match=f"Cannot reach the scheduler at .*{address}"):
            tk.tune(MODEL, tmp_path, cluster=tk.Cluster(address, "board"))


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("192.0.2.1:8786", "needs mutual TLS"),
        ("tcp://farm.example:8786", "needs mutual TLS"),
        ("tcp://127.0.0.1.example:8786", "needs mutual TLS"),
        ("tcp://0.0.0.0:8786", "needs mutual TLS"),
        ("tls://192.0.2.1:8786", "go together"),
        ("inproc://127.0.0.1/1/2", "HOST:PORT"),
        ("127.0.0.1", "HOST:PORT"),
    ],
)
def test_addresses_are_judged_from_their_text(address, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        checked_address(tk.Cluster(address, "board"))


def test_loopback_needs_no_tls_and_insecure_waives_it():
    assert checked_address(tk.Cluster("[::1]:1", "board")) == "tcp://[::1]:1"
    assert checked_address(tk.Cluster("192.0.2.1:1", "board", insecure=True)) == "tcp://192.0.2.1:1"
