"""The real route: the command line, embedded Ray, Tune, Train and Data."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

from benchmarks.bench import set_options
from mammo_ray.scratch import scratch_folder


def command(data, out, changes):
    options = [f"--data={name}={place}" for name, place in data.items()]
    options += set_options(changes)
    return [sys.executable, "-m", "mammo_ray", "run", "demo", f"--out={out}", *options]


class Watched:
    """A command, with every process that it starts and every address that they use."""

    def __init__(self, arguments, log):
        self.log, self.processes, self.addresses = log, set(), set()
        # Importing the engine elsewhere in this test run must not prepare the ground for it.
        plain = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
        with log.open("w") as file:
            self.main = psutil.Popen(
                arguments,
                stdout=file,
                stderr=file,
                start_new_session=True,
                # A shell starts its background jobs, perhaps these tests, with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                env=plain | {"RAY_worker_niceness": "0"},
            )

    def watch(self, until=lambda: False):
        deadline = time.monotonic() + 600
        while self.main.poll() is None and not until():
            if time.monotonic() > deadline:
                self.main.terminate()
                pytest.fail(f"No end in sight:\n{self.log.read_text()}")
            with suppress(psutil.Error):
                self.processes |= set(self.main.children(recursive=True))
            ours = {process.pid for process in self.processes} | {self.main.pid}
            for connection in (each for each in psutil.net_connections() if each.pid in ours):
                self.addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
            time.sleep(0.5)
        return self.main.poll()

    def left_behind(self, seconds=5):
        _, alive = psutil.wait_procs(self.processes, timeout=seconds)
        return [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]

    def off_loopback(self):
        assert self.addresses
        plain = (address.removeprefix("::ffff:") for address in self.addresses)
        return [address for address in plain if not ipaddress.ip_address(address).is_loopback]


def assert_each_test_sample_scored_once(out):
    predictions = pd.read_parquet(out / "predictions.parquet").query("role == 'test'")
    expected = sorted(pd.read_parquet(out / "splits.parquet").query("role == 'test'")["sample_id"])
    assert expected
    for _, rows in predictions.groupby("arm"):
        assert sorted(rows["sample_id"]) == expected
    return predictions


def test_a_staged_study_survives_ctrl_c_and_then_trains_nothing(phantom_data, tiny, run_here, tmp_path):
    out = tmp_path / "run"
    changes = tiny | {"arms": ["mstl"], "max_folds": 1, "epochs": 2, "stages.cells.training.epochs": 25}
    changes |= {"resources.checkpoint_seconds": 0, "resources.threads": 1}
    first = Watched(command(phantom_data, out, changes), tmp_path / "first.log")
    assert first.watch(until=lambda: any(out.glob("fits/*/checkpoints/*.pt"))) is None, first.log.read_text()
    os.killpg(first.main.pid, signal.SIGINT)
    assert first.watch() == 130, first.log.read_text()
    assert first.left_behind() == []
    assert "Traceback" not in first.log.read_text() and "same command continues" in first.log.read_text()
    assert not (out / "results.json").exists()

    second = Watched(command(phantom_data, out, changes), tmp_path / "second.log")
    assert second.watch() == 0, second.log.read_text()
    assert (second.off_loopback(), second.left_behind()) == ([], [])
    assert len(second.log.read_text().splitlines()) < 25
    assert "phantom" in (out / "report.html").read_text()
    resumed = assert_each_test_sample_scored_once(out)
    undisturbed = run_here("demo", phantom_data, tmp_path / "undisturbed", changes).predictions
    assert resumed["score"].tolist() == undisturbed.query("role == 'test'")["score"].tolist()

    written = {file: file.stat().st_mtime_ns for file in out.glob("fits/**/*")}
    third = Watched(command(phantom_data, out, changes), tmp_path / "third.log")
    assert third.watch() == 0
    assert {file: file.stat().st_mtime_ns for file in out.glob("fits/**/*")} == written


def test_two_workers_score_each_sample_once_and_stay_on_loopback(textured, tiny, tmp_path):
    data = {"mammograms": textured(patients=39, images=3)}
    changes = tiny | {
        "arms": ["control"],
        "max_folds": 1,
        "epochs": 10,
        "resources.workers": 2,
        "resources.device": "cpu",
    }
    run = Watched(command(data, tmp_path / "run", changes), tmp_path / "log")
    assert run.watch() == 0, run.log.read_text()
    assert len(assert_each_test_sample_scored_once(tmp_path / "run")) % 2 == 1
    (record,) = tmp_path.glob("run/fits/*/fit.json")
    assert json.loads(record.read_text())["workers"] == 2
    assert run.off_loopback() == []


def test_ray_imported_first_still_stays_on_loopback_behind_a_token_that_does_not_outlast_it(tmp_path):
    code = """
import os, time, ray
before = dict(os.environ)
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from mammo_ray.engine.session import ray_session
with ray_session():
    assert is_token_auth_enabled() and ray.get(ray.remote(is_token_auth_enabled).remote())
    time.sleep(1)
ours = {name for name in os.environ.keys() - before.keys() if name.startswith(("RAY", "TUNE", "NCCL", "GLOO"))}
assert not ours, ours
"""
    run = Watched([sys.executable, "-c", code], tmp_path / "log")
    assert run.watch() == 0, run.log.read_text()
    assert run.off_loopback() == []


def test_a_killed_driver_leaves_no_process_and_no_scratch_folder(tmp_path):
    code = """
import time, ray
from mammo_ray.engine.session import ray_session
with ray_session():
    print(ray.get_runtime_context().get_temp_dir(), flush=True)
    time.sleep(600)
"""
    run = Watched([sys.executable, "-c", code], tmp_path / "log")
    run.watch(until=lambda: "/tmp/mr" in run.log.read_text())
    run.processes |= set(run.main.children(recursive=True))
    scratch = Path(run.log.read_text().split()[-1])
    assert scratch.is_dir() and len(run.processes) > 3
    run.main.kill()
    assert run.left_behind(seconds=60) == [] and not scratch.exists()


def test_a_start_clears_an_abandoned_scratch_folder_and_spares_a_live_one():
    abandoned = Path(tempfile.mkdtemp(prefix="mr", dir="/tmp"))
    (abandoned / "mammo-ray.lock").touch()
    with scratch_folder() as first, scratch_folder():
        assert (abandoned.exists(), first.exists()) == (False, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_gpu_that_is_not_there_gives_one_message(phantom_data, tmp_path):
    done = subprocess.run(
        command(phantom_data, tmp_path, {"resources.device": "gpu", "epochs": 100}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "this machine has none" in done.stderr


def test_help_imports_neither_torch_nor_ray():
    code = "import sys, mammo_ray.cli; print({'torch', 'ray', 'pandas'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
