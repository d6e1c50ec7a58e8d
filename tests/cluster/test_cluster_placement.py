"""Whatever the cluster's size, the fits that are let run together also fit on it together."""

import itertools

import pytest

from mammo_ray.engine.capacity import Capacity, Machine
from mammo_ray.engine.placement import choose_placement, without_idle_cores
from mammo_ray.errors import UserError
from mammo_ray.settings import Resources
from mammo_ray.storage import Location
from mammo_ray.studies.state import Trial
from mammo_ray.workflows.run import check


def cluster(*workers, autoscaling=True):
    return Capacity((Machine(0, 0), *workers), autoscaling, embedded=False, object_store_bytes=2**30)


def test_an_autoscaling_cluster_takes_gpus_that_are_not_there_yet_and_four_at_most():
    placement = choose_placement(Resources(), cluster(*[Machine(0, 1)] * 8, Machine(8, 0)), width=10)
    assert (placement.gpu, placement.concurrent) == (True, 4)


def test_the_limit_on_concurrent_fits_holds_in_both_directions():
    gpus = cluster(*[Machine(0, 1)] * 8)
    limits = [
        choose_placement(Resources(max_concurrent_fits=limit), gpus, width=50).concurrent
        for limit in (1, 6, 20)
    ]
    assert limits == [1, 6, 8]


@pytest.mark.parametrize("sharing", range(1, 17))
def test_fits_that_share_a_card_do_not_ask_for_more_than_the_card(sharing):
    placement = choose_placement(
        Resources(fits_per_gpu=sharing), cluster(Machine(4, 1), autoscaling=False), width=50
    )
    assert placement.concurrent == sharing == int(1 / placement.per_worker["GPU"] + 1e-9)


def test_no_size_of_cluster_deadlocks():
    for nodes, cpus, workers, threads in itertools.product((1, 2, 5), (1, 2, 3, 16), (1, 2, 3), (None, 1, 8)):
        resources, capacity = (
            Resources(workers=workers, threads=threads),
            cluster(*[Machine(cpus, 0)] * nodes),
        )
        if workers > nodes * cpus:
            with pytest.raises(UserError, match=f"needs {workers} workers"):
                choose_placement(resources, capacity, width=10)
        else:
            placement = choose_placement(resources, capacity, width=10)
            assert 1 <= placement.concurrent * workers <= nodes * (cpus // placement.per_worker["CPU"])


@pytest.mark.parametrize(("gigabytes", "fits", "threads"), [(4, 1, 12), (8, 1, 12), (16, 3, 4), (64, 4, 3)])
def test_a_laptop_runs_only_as_many_fits_as_its_memory_holds(gigabytes, fits, threads):
    laptop = Capacity((Machine(12, 0),), False, True, 2**30, memory_bytes=gigabytes * 2**30)
    placement = choose_placement(Resources(), laptop, width=10)
    assert (placement.concurrent, placement.threads) == (fits, threads)
    assert choose_placement(Resources(max_concurrent_fits=2), laptop, width=10).concurrent == 2


def test_a_lone_head_without_cpus_is_refused():
    with pytest.raises(UserError, match="no CPU"):
        choose_placement(Resources(), cluster(autoscaling=False), width=1)


@pytest.mark.parametrize(
    ("changes", "wide"),
    [
        ({}, ["mstl-cells-shared"]),
        ({"arms": "control"}, ["control-mammograms-fold4"]),
        ({"arms": "control", "max_folds": 4}, []),
        ({"resources.threads": 1}, []),
    ],
)
def test_a_trial_that_would_run_alone_takes_both_cores(phantom_data, tmp_path, changes, wide):
    plan = check("mstl", phantom_data, Location.of(tmp_path), changes).state(gpu=False).plan
    laptop = Capacity((Machine(2, 0),), autoscaling=False, embedded=True, object_store_bytes=2**30)
    placement = without_idle_cores(
        choose_placement(plan.study.resources, laptop, len(plan.members)), plan, laptop
    )
    asked = {fit.label: placement.of(Trial((fit,))) for fit in plan.fits.values()}
    assert [
        label for label, each in asked.items() if (each.threads, each.per_worker) != (1, {"CPU": 1})
    ] == wide
    assert all((asked[label].threads, asked[label].per_worker) == (2, {"CPU": 2}) for label in wide)
