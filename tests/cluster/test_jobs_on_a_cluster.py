"""The real `ray job submit`, to a head and two worker nodes, with all data and results on an S3 server.

The tests share one cluster, because starting it costs more than they do.
"""

import io
import json
import os
import re
import shutil
import struct
import time
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from loopback_site import BUCKET, REPOSITORY, wait_until
from safetensors.torch import load, save_file
from site_jobs import DATA, ONE_FIT, SMALL, finish, fit_records, options, scored_once, submit
from tensorboardX.proto.event_pb2 import Event

import mammo_ray
from mammo_ray.storage import Location

FITS = {"mstl-cells-shared", "mstl-mammograms-fold0", "control-mammograms-fold0"}
FIGURES = {"train_loss", "validation_loss", "images_per_second", "data_wait_seconds"}
LONG_FIT = ONE_FIT | {"epochs": 20, "resources.checkpoint_seconds": 0}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def bare_job(site, tmp_path_factory):
    """A local copy of what `ray job submit jobs/mstl.py` left in the bucket, with its output as job.log."""
    log = finish(site, site.submit("jobs/mstl.py"))
    site.download(BUCKET / "runs/mstl", copy := tmp_path_factory.mktemp("bare"))
    (copy / "job.log").write_text(log)
    return copy


def test_the_bare_command_goes_from_a_bucket_to_a_report_and_models(site, bare_job):
    assert set(scored_once(site, BUCKET / "runs/mstl")["arm"]) == {"mstl", "control"}
    assert "3 fits to train, 0 finished; 2 at a time" in (bare_job / "job.log").read_text()
    assert "phantom" in (bare_job / "report.html").read_text()
    assert mammo_ray.load_model(bare_job / "models/mstl").record.arm == "mstl"


def test_no_credential_reaches_the_run_folder_or_a_log(site, bare_job):
    logs = site.folder() / "ray/session_latest/logs"
    files = [file for folder in (bare_job, logs) for file in folder.rglob("*") if file.is_file()]
    assert {"tuner.pkl", "ray.log", "raylet.out"} <= {file.name for file in files}
    secrets = [secret.encode() for secret in site.secrets()]
    assert [file for file in files if any(secret in file.read_bytes() for secret in secrets)] == []


def scalar_tags(file):
    stream, tags = io.BytesIO(file.read_bytes()), set()
    # Each record is a length, its checksum, an event and its checksum.
    while header := stream.read(12):
        event = Event.FromString(stream.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4])
        tags |= {value.tag.removeprefix("ray/tune/") for value in event.summary.value}
    return tags


def test_tensorboard_names_each_trial_and_has_its_figures(bare_job):
    tags = {}
    for file in bare_job.glob("launches/0001/tune/*/events.out.*"):
        tags.setdefault(file.parent.name, set()).update(scalar_tags(file))
    assert set(tags) == FITS
    assert all(each >= FIGURES for each in tags.values())
    assert "validation_auc" in tags["mstl-mammograms-fold0"]


def test_rays_dashboard_names_each_trial_and_has_its_figures(site, bare_job):
    assert site.task_names() >= FITS
    logs = "".join(file.read_text() for file in site.folder().glob("ray/session_latest/logs/worker-*.out"))
    (line,) = re.findall("mstl-mammograms-fold0 epoch=2 .*", logs)
    assert set(re.findall(r"(\w+)=", line)) >= FIGURES | {"validation_auc"}


def test_a_local_path_that_workers_do_not_see_is_refused(site):
    out = site.folder() / "head-only/run"
    status, log = site.outcome(submit(site, out, ONE_FIT))
    assert status == 1
    assert f"{out} is a local path that the node 127.0.0." in log
    assert "exit code 2" in log
    assert not (out / "fits").exists()


def kill_worker(site, job, again):
    site.kill_trainer()
    return job


def kill_trial(site, job, again):
    site.kill_trial()
    return job


def kill_node(site, job, again):
    site.kill_trainers_node()
    site.start_worker()
    return job


def kill_driver(site, job, again):
    site.kill_driver()
    assert site.outcome(job)[0] == 1
    return again()


def stop_storage(site, job, again):
    site.stop_storage()
    site.resume_trainer()
    time.sleep(45)
    site.start_storage()
    return job


@pytest.fixture(scope="module")
def undisturbed(run_here, phantom_data, tmp_path_factory):
    run = run_here("mstl", phantom_data, tmp_path_factory.mktemp("undisturbed"), LONG_FIT)
    (logits,) = run.path.glob("fits/*/scores-*.json")
    return logits.relative_to(run.path), logits.read_bytes(), run.predictions.query("role == 'test'")["score"]


needs_weed = pytest.mark.skipif(not shutil.which("weed"), reason="moto's server forgets all when it stops")


@pytest.mark.parametrize(
    "fault",
    [
        kill_worker,
        pytest.param(kill_trial, marks=slow),
        pytest.param(kill_node, marks=slow),
        pytest.param(kill_driver, marks=slow),
        pytest.param(stop_storage, marks=[slow, needs_weed]),
    ],
)
def test_a_fault_mid_fit_repeats_no_saved_epoch_and_changes_no_prediction(site, undisturbed, fault):
    out = BUCKET / f"runs/{fault.__name__}"

    def checkpoints():
        return [file for file in site.call(Location.files, out / "fits") if file.name.endswith(".pt")]

    job = submit(site, out, LONG_FIT)
    wait_until(
        lambda: any(file.name >= "000003" for file in checkpoints()) or not site.running(job), "epoch 3"
    )
    assert site.running(job), site.outcome(job)[1]
    site.pause_trainer()
    checkpoint = torch.load(io.BytesIO(site.call(Location.read_bytes, checkpoints()[-1])), weights_only=True)
    saved = json.loads(checkpoint["standing"])["history"]
    finish(site, fault(site, job, lambda: submit(site, out, LONG_FIT)))

    (record,) = fit_records(site, out).values()
    assert 3 <= len(saved) < len(record["history"]) == LONG_FIT["epochs"]
    # An epoch's entry holds its wall-clock time, which a repeated epoch would not match.
    assert record["history"][: len(saved)] == saved
    logits_file, logits, scores = undisturbed
    assert site.call(Location.read_bytes, out / str(logits_file)) == logits
    # Calibration runs in the driver, and its last bit can differ between processes.
    assert scored_once(site, out)["score"].tolist() == pytest.approx(scores.tolist(), abs=1e-12)
    assert checkpoints() == []
    wait_until(lambda: not site.reservations(), "every node to be freed", 30)


@slow
def test_a_failed_fit_leaves_the_others_and_the_same_command_completes_the_run(site, phantom_data):
    out, data = BUCKET / "runs/failed", DATA | {"cells": BUCKET / "datasets/damaged"}
    site.upload(phantom_data["cells"], data["cells"])
    shard, changes = site.call(Location.files, data["cells"] / "cell")[0], SMALL
    # Of the right size, so that only reading it shows the damage.
    site.call(Location.write_bytes, shard, bytes(site.call(Location.size, shard)))

    status, log = site.outcome(submit(site, out, changes, data))
    assert status == 1
    assert "exit code 1" in log
    assert f"mstl-cells-shared: {shard} is missing or damaged" in log, log
    assert "mstl-mammograms-fold0: not started" in log
    assert set(scored_once(site, out)["arm"]) == {"control"}
    finished = fit_records(site, out)

    site.upload(phantom_data["cells"], data["cells"])
    assert "2 fits to train, 1 finished" in finish(site, submit(site, out, changes, data))
    assert set(scored_once(site, out)["arm"]) == {"control", "mstl"}
    assert finished.items() <= fit_records(site, out).items()


@slow
def test_a_stalled_fit_is_ended_while_the_others_finish_on_a_shared_disk(site, phantom_data):
    out = site.folder() / "stalled"
    changes = ONE_FIT | {"max_folds": 2, "resources.retries": 0, "resources.wait_minutes": 1.5}
    stalling = mammo_ray.run("mstl", phantom_data, out, changes, dry_run=True).fits[0]
    (out / "launches").mkdir(parents=True)
    # Reading a pipe that nobody writes to never returns.
    (pipe := out / f"fits/{stalling.name}/checkpoints/000001-stuck.pt").parent.mkdir(parents=True)
    os.mkfifo(pipe)

    status, log = site.outcome(submit(site, out, changes, phantom_data))
    assert status == 1
    assert f"Some fits did not finish:\n  {stalling.label}: its worker was killed" in log
    assert set(pd.read_parquet(out / "predictions.parquet")["fold"]) == {1}

    pipe.unlink()
    assert "1 fits to train, 1 finished" in finish(site, submit(site, out, changes, phantom_data))


@slow
def test_one_fit_on_two_nodes_from_an_uploaded_checkout(site, tmp_path):
    for name in ("jobs", "mammo_ray"):
        shutil.copytree(REPOSITORY / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", ".rayignore"):
        shutil.copy(REPOSITORY / name, tmp_path)
    out = BUCKET / "runs/two-nodes"
    study = [
        "python",
        "jobs/study.py",
        "mstl",
        *options(out, ONE_FIT | {"resources.workers": 2}),
    ]
    finish(site, site.submit(f"--working-dir={tmp_path}", "--", *study))
    assert [record["workers"] for record in fit_records(site, out).values()] == [2]
    scored_once(site, out)


@slow
def test_ingest_and_prediction_jobs_work_from_bucket_to_bucket(
    site, textured, phantom_data, run_here, tmp_path
):
    local = textured(patients=50, images=4)
    site.upload(local.parent, BUCKET / "sources/textured")
    dataset = BUCKET / "datasets/textured"
    manifest = BUCKET / "sources/textured/manifest.csv"
    finish(site, site.submit("jobs/ingest.py", "manifest", str(manifest), str(dataset)))
    cards = site.call(Location.read_bytes, dataset / "card.json"), Path(local, "card.json").read_bytes()
    assert len({json.loads(card)["fingerprint"] for card in cards}) == 1

    model = run_here("mstl", phantom_data, tmp_path / "run", ONE_FIT).path / "models/control"
    site.upload(model, BUCKET / "models/control")
    scores = BUCKET / "scores/textured.csv"
    finish(
        site,
        site.submit("--", "jobs/predict.py", str(BUCKET / "models/control"), str(dataset), f"--out={scores}"),
    )
    assert pd.read_csv(io.BytesIO(site.call(Location.read_bytes, scores)))["sample_id"].nunique() == 200


@slow
def test_workers_get_pretrained_weights_that_only_the_head_can_fetch(site):
    backbone, revision = "test_resnet.r160_in1k", "0" * 40
    cache = site.folder() / f"head-only/hub-home/hub/models--timm--{backbone}"
    for folder in ("refs", f"snapshots/{revision}"):
        (cache / folder).mkdir(parents=True)
    (cache / "refs/main").write_text(revision)
    published = timm.create_model(backbone).state_dict()
    save_file(published, cache / f"snapshots/{revision}/model.safetensors")

    out, changes = BUCKET / "runs/cbam", SMALL | {"network.backbone": backbone, "network.pretrained": True}
    finish(site, site.submit("--", "jobs/cbam.py", *options(out, changes)))
    assert scored_once(site, out)["arm"].nunique() == 4
    frozen = [file for file in site.call(Location.files, out / "fits") if file.name == "backbone.safetensors"]
    assert len(frozen) == 4
    for file in frozen:
        weights = load(site.call(Location.read_bytes, file))
        assert torch.equal(weights["model.conv1.0.weight"], published["conv1.0.weight"])


@slow
def test_a_worker_that_cannot_write_the_run_stops_the_job_before_any_fit(new_site):
    with new_site() as site:
        site.start_head()
        site.start_worker(AWS_ENDPOINT_URL="http://127.0.0.1:9")
        out = BUCKET / "runs/unwritable"
        _, log = site.outcome(submit(site, out, ONE_FIT))
        assert "exit code 2" in log and "cannot store its results" in log and "AWS_ENDPOINT_URL" in log
        assert not site.call(Location.exists, out / "fits")


@slow
def test_the_manuals_plug_in_and_checkpoint_reach_the_workers_of_a_job(site, manuals_files, phantom_manifest):
    shutil.copytree(REPOSITORY / "jobs", manuals_files / "jobs")
    site.call(
        Location.write_bytes, weights := BUCKET / "encoder.pt", (manuals_files / "encoder.pt").read_bytes()
    )
    (manuals_files / "encoder.pt").unlink()
    changes = {
        "arms": ["mine"],
        "network.weights": weights.uri,
        "input.size": 32,
        "epochs": 2,
        "max_folds": 1,
    }
    out, data = BUCKET / "runs/mine", {"mammograms": DATA["mammograms"]}
    script = ["python", "jobs/study.py", "mine.yaml", *options(out, changes, data)]
    finish(site, site.submit("--working-dir", str(manuals_files), "--", *script))
    site.download(out / "models/mine", manuals_files / "model")
    model = mammo_ray.load_model(manuals_files / "model", manuals_files / "my_ideas.py")
    tested = scored_once(site, out).set_index("sample_id")["score"]
    scores = model.predict(phantom_manifest).set_index("sample_id")["score"]
    assert (scores[tested.index] - tested).abs().max() < 1e-5
