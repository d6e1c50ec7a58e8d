"""Ray's real autoscaler, on its fake node provider, whose nodes are processes on this machine."""

from pathlib import Path

import pytest
import torch
from loopback_site import BUCKET, OBJECT_STORE_BYTES, wait_until
from site_jobs import ONE_FIT, finish, scored_once, submit

from mammo_ray.storage import Location

pytestmark = pytest.mark.slow

HEAD_ID = "f" * 51 + "00000"
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
VARIABLES = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    # Train's usual minute, shortened: machines take many times longer to come than it waits.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1",
}


GPU_NODE = {"CPU": 0, "GPU": 1}


def definition(provider, offers=None):
    worker = (offers or {"CPU": 1}) | {"object_store_memory": OBJECT_STORE_BYTES}
    return {
        "cluster_name": "test",
        "max_workers": 3,
        "idle_timeout_minutes": 0.2,
        "provider": {
            "type": "external",
            "module": provider,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 3},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_start_ray_commands": [],
    }


def sizes_during(site, job):
    sizes = []
    wait_until(
        lambda: sizes.append(len(site.live_workers())) or not site.running(job), "the job", 900, pause=2
    )
    return sizes


@pytest.mark.parametrize(("version", "folds", "limit"), [(2, 3, 2), (1, 1, 1)])
def test_a_study_scales_from_zero_up_to_its_limit_and_back(new_site, version, folds, limit):
    with new_site(**VARIABLES, RAY_enable_autoscaler_v2=str(version - 1)) as site:
        site.start_head(definition(PROVIDER))
        sizes = [len(site.live_workers())]
        out = BUCKET / "runs/scaled"
        changes = {"max_folds": folds, "resources.max_concurrent_fits": limit, "resources.retries": 0}
        job = submit(site, out, ONE_FIT | changes)
        sizes += sizes_during(site, job)
        finish(site, job)
        assert (sizes[0], max(sizes)) == (0, limit)
        assert scored_once(site, out)["fold"].nunique() == folds
        wait_until(lambda: not site.live_workers(), "the workers to be given back", pause=2)


def test_fits_are_placed_on_gpu_nodes_that_come_from_zero_and_offer_no_cpu(new_site, stand_in, tmp_path):
    variables = VARIABLES | stand_in("card", tmp_path / "given")
    with new_site(**variables, RAY_enable_autoscaler_v2="1") as site:
        site.start_head(definition(PROVIDER, GPU_NODE))
        assert not site.live_workers()
        out = BUCKET / "runs/gpus"
        job = submit(site, out, ONE_FIT | {"max_folds": 2, "resources.retries": 0})
        sizes = sizes_during(site, job)
        assert "1 GPU for each worker" in finish(site, job)
        assert max(sizes) == 2
        assert scored_once(site, out)["fold"].nunique() == 2
    assert (tmp_path / "given").read_text().splitlines() == ["{'GPU': 1.0}"] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_a_card_that_torch_cannot_use_costs_one_node_and_starts_no_fit(new_site):
    with new_site(**VARIABLES, RAY_enable_autoscaler_v2="1") as site:
        site.start_head(definition(PROVIDER, GPU_NODE))
        out = BUCKET / "runs/broken"
        job = submit(site, out, ONE_FIT | {"max_folds": 3})
        assert max(sizes_during(site, job)) == 1
        _, log = site.outcome(job)
        assert "exit code 2" in log and "Traceback" not in log
        assert "cannot use its card" in log and "resources.device=cpu" in log
        assert not site.call(Location.exists, out / "fits")


def test_an_ingest_gets_a_worker_from_zero(new_site, phantom_manifest):
    with new_site(**VARIABLES, RAY_enable_autoscaler_v2="1") as site:
        site.start_head(definition(PROVIDER))
        site.upload(phantom_manifest.parent, BUCKET / "sources")
        places = str(BUCKET / "sources/manifest.csv"), str(BUCKET / "datasets/new")
        assert "47 patients" in finish(site, site.submit("jobs/ingest.py", "manifest", *places))


def test_machines_that_never_come_end_the_wait_with_a_reason(new_site):
    variables = VARIABLES | {"PYTHONPATH": str(Path(__file__).parent)}
    with new_site(**variables, RAY_enable_autoscaler_v2="1") as site:
        site.start_head(definition("sold_out_provider.SoldOut"))
        status, log = site.outcome(
            submit(site, BUCKET / "runs/waiting", ONE_FIT | {"resources.wait_minutes": 0.5})
        )
        assert status == 1
        assert "Gave up after 0.5 minutes waiting for a worker with 1 CPU" in log
        assert "Traceback" not in log
